"""That an update of a small part does not cost a copy of the whole block."""

import jax
import numpy as np
import pytest

from momentumd_server.devices import xla_programs as programs

SIZE = 1 << 20


@pytest.mark.parametrize("part", [programs.Window(32, 3, 9), programs.Rows(np.arange(16) * 8)], ids=["window", "rows"])
def test_writing_a_part_is_done_in_place(part):
    plane, data = jax.ShapeDtypeStruct((SIZE,), np.float32), jax.ShapeDtypeStruct((64,), np.float32)
    memory = programs.write.lower(plane, part, data).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 4 * SIZE
    assert memory.temp_size_in_bytes < SIZE
