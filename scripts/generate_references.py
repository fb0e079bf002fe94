"""Rewrites the parts of the docs that come from the code; with --check, fails if they are stale."""

import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from momentumd_server.tensorflow.graphs.expanding import FUNCTIONAL
from momentumd_server.tensorflow.ops import OPS
from momentumd_server.tensorflow.program import ROLES

DOCS = Path(__file__).resolve().parent.parent / "docs"


def tensorflow_ops() -> str:
    groups = defaultdict(list, {"Control flow, calls and transfers": [*FUNCTIONAL, *ROLES]})
    for name, entry in OPS.items():
        limits = ", ".join(f"{key}={value!r}" for key, value in entry.only.items())
        topic = re.split(r"[.:]", sys.modules[entry.function.__module__].__doc__)[0]
        groups[topic].append(f"{name} (only {limits})" if limits else name)
    items = (f"- **{topic}:** " + ", ".join(sorted(names)).replace("_", r"\_") + "." for topic, names in groups.items())
    lines = (textwrap.fill(item, 120, subsequent_indent="  ", break_long_words=False) for item in items)
    return f"There are {sum(map(len, groups.values()))}.\n\n" + "\n".join(lines)


PARTS = {"tensorflow.md": tensorflow_ops}


def rewritten(page: str) -> str:
    before, _, after = re.split(r"(?s)(<!-- generated -->.*<!-- end -->)", (DOCS / page).read_text())
    return f"{before}<!-- generated -->\n{PARTS[page]()}\n<!-- end -->{after}"


if __name__ == "__main__":
    stale = {page: text for page in PARTS if (text := rewritten(page)) != (DOCS / page).read_text()}
    if sys.argv[1:] == ["--check"]:
        sys.exit(f"stale references in {', '.join(stale)}; run `make references`" if stale else 0)
    for page, text in stale.items():
        (DOCS / page).write_text(text)
