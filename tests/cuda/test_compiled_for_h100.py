"""The device programs, compiled for an H100 by JAX's CUDA plugin. That takes no GPU, and runs nothing."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import momentumd as md
from momentumd_server.devices import xla
from momentumd_server.devices import xla_programs as programs
from momentumd_server.devices.formulas import FORMULAS
from momentumd_server.devices.xla_pieces import Layout, real_dtype
from momentumd_server.tracing.modules import load_rules
from tests.support import own_rules
from tests.support.arrays import BFLOAT16, TRAINABLE

# The limits of compute capability 9.0, and the card's own figures.
H100 = """
platform_name: "CUDA"
device_description_str: "H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
RULES = [
    md.Momentum(0.1),
    md.Momentum(0.1, form="keras"),
    md.Adagrad(0.1),
    md.Adam(0.1),
    md.Adam(0.1, amsgrad=True),
    md.Average(),
    md.Momentum(0.1, momentum=0),
    md.Momentum(0.1, momentum=0, form="keras"),
    md.Ftrl(0.1),
    md.Ftrl(0.1, learning_rate_power=-0.3),
    md.FedAdam(0.1),
    md.Yogi(0.1, tau=0.5),
    md.RMSprop(0.1, weight_decay=0.03),
    md.RMSprop(0.1, momentum=0.9),
    md.RMSprop(0.1, centered=True),
    md.RMSprop(0.1, momentum=0.9, centered=True),
    md.Lion(0.1, weight_decay=0.03),
]
OWN = [md.Custom("signum", 0.1), md.Custom("corrected", 0.1, {"eps": 0.01}), md.Custom("everything", 0.1)]
# What an object stores, and what its gradients come in. Complex numbers reach a rule as pairs of real ones.
DTYPES = [("float32", "float32"), ("float64", "float64"), ("float32", "float16"), ("float32", BFLOAT16)]
PLANE_BYTES = 20 << 30  # A 60 GiB table with Adam, whose elements 32 bits cannot count.
ROOM_FOR_A_CALL = xla.RESERVE_BYTES // xla.CHANNELS


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


@functools.cache
def h100():
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    return jax.sharding.NamedSharding(jax.sharding.Mesh([device], "device"), jax.sharding.PartitionSpec())


def array(shape, dtype):
    return jax.ShapeDtypeStruct(shape, np.dtype(dtype), sharding=h100())


def nbytes(arrays):
    return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(arrays))


def memory_of(program, *arguments):
    compiled = program.lower(*arguments).compile()
    assert " while(" not in compiled.as_text()
    return compiled.memory_analysis()


def assert_in_place(memory, planes):
    """But for the list of a program's outputs, and a few scalars."""
    assert memory.alias_size_in_bytes == nbytes(planes)
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes <= 64
    assert memory.temp_size_in_bytes <= 4096


def largest_piece(dtype, width, by_rows):
    """Of a very large block: a plane, a part of it, and the part's size."""
    dtype = np.dtype(dtype)
    layout = Layout.of("GPU", dtype, PLANE_BYTES // dtype.itemsize // width * width, width)
    ids = np.arange(layout.lines_in_piece) if by_rows else None
    piece = next(layout.pieces(0, layout.size, ids))
    return array(layout.shape, dtype), jax.tree.map(lambda each: array(each.shape, each.dtype), piece.part), piece.size


def check_step(step, choice, plane_count, stored, given, k):
    if k.dtype.kind != "c":
        size = xla.WINDOW_BYTES // np.dtype(given).itemsize
        planes = (array(Layout.of("GPU", np.dtype(stored), size, 64).shape, stored),) * plane_count
        assert_in_place(memory_of(programs.step_whole, planes, array((size,), given), k, step, choice), planes)
    check_pieces(step, choice, plane_count, stored, given, k)


def check_pieces(step, choice, plane_count, stored, given, k):
    for width, by_rows in ((1, False), (1, True), (64, True)):
        plane, part, size = largest_piece(stored, width, by_rows)
        inputs = (part, array((size,), given), k)
        memory = memory_of(programs.step_part, (plane,) * plane_count, *inputs, step, choice)
        assert nbytes(inputs) + memory.output_size_in_bytes + memory.temp_size_in_bytes <= ROOM_FOR_A_CALL


def test_every_kernel_has_a_rule_here():
    assert {rule.kernel for rule in RULES} == set(FORMULAS)


@pytest.mark.parametrize(("stored", "given"), DTYPES, ids=str)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.kernel)
def test_a_rule_updates_in_place_and_within_the_reserve(rule, stored, given):
    k = array((1 + len(rule.numbers(0.1, 1)),), stored)
    check_step(programs.apply_rule, rule.kernel, 1 + rule.slots, stored, given, k)


@pytest.mark.parametrize("rule", OWN, ids=lambda rule: rule.name)
def test_a_traced_rule_goes_in_pieces_if_it_cannot_update_in_place(rule):
    rule = rule.defined_by(load_rules([own_rules.__file__])[rule.name])
    k = array((1 + len(rule.numbers(0.1, 1)),), "float32")
    plane = array((xla.WINDOW_BYTES // 4,), "float32")
    assert programs.steps_in_place(rule.kernel, (plane,) * (1 + rule.slots), plane, k) == (rule.name != "everything")
    check_pieces(programs.apply_rule, rule.kernel, 1 + rule.slots, "float32", "float32", k)


@pytest.mark.parametrize("dtype", TRAINABLE, ids=str)
def test_the_raw_op_updates_in_place_and_within_the_reserve(dtype):
    stored = real_dtype(np.dtype(dtype))
    check_step(programs.raw_momentum, True, 2, stored, stored, array((2,), dtype))


@pytest.mark.parametrize(("stored", "given"), [*DTYPES, ("float16", "float16"), (BFLOAT16, BFLOAT16)], ids=str)
@pytest.mark.parametrize(("width", "by_rows"), [(1, False), (100, False), (1, True), (100, True)])
def test_a_write_takes_no_memory_and_a_read_stays_within_the_reserve(stored, given, width, by_rows):
    plane, part, size = largest_piece(stored, width, by_rows)
    assert_in_place(memory_of(programs.write, plane, part, array((size,), given)), plane)
    memory = memory_of(programs.read, plane, part, size, np.dtype(given))
    assert nbytes(part) + memory.output_size_in_bytes + memory.temp_size_in_bytes <= ROOM_FOR_A_CALL
