import importlib
import re
from itertools import pairwise
from pathlib import Path

import pytest

from momentumd_protos import v1

FILES = sorted(Path(v1.__file__).parent.glob("*.proto"))
DECLARATION = re.compile(r"\s*(rpc \w+|[\w<][\w.<>, ]* = \d+)")


def members_in(scope):
    """How many fields and enum values a message has, at any depth."""
    nested = [each for each in scope.nested_types if not each.GetOptions().map_entry]
    return len(scope.fields) + sum(len(each.values) for each in scope.enum_types) + sum(map(members_in, nested))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_rpc_and_field_has_a_comment(path):
    lines = path.read_text().splitlines()
    declared = [(above, line) for above, line in pairwise(lines) if DECLARATION.match(line)]
    assert [line for above, line in declared if "//" not in line and not above.lstrip().startswith("//")] == []

    # The pattern has missed none.
    file = importlib.import_module(f"{v1.__name__}.{path.stem}_pb2").DESCRIPTOR
    assert len(declared) == (
        sum(map(members_in, file.message_types_by_name.values()))
        + sum(len(each.values) for each in file.enum_types_by_name.values())
        + sum(len(each.methods) for each in file.services_by_name.values())
    )
