"""A rule's one function, as the back ends compile it."""

import subprocess
import sys
import zlib

import numpy as np
import pytest

import momentumd as md
from momentumd_server.devices import kernels
from momentumd_server.devices.formulas import FORMULAS

# The CRC-32 of the state after `state_after_steps`. Journals on disk were written by kernels that gave these.
CHECKSUMS = {
    md.Momentum(0.1, weight_decay=0.03): 0xC111E6D9,
    md.Momentum(0.1, nesterov=True): 0x46A594E0,
    md.Momentum(0.1, form="keras", weight_decay=0.03): 0x5029E15A,
    md.Momentum(0.1, form="keras", nesterov=True): 0xF33B9B2F,
    md.Adagrad(0.1, weight_decay=0.03, initial_accumulator_value=0.1): 0x3FF2379D,
    md.Adam(0.1, weight_decay=0.03): 0x90EB4458,
    md.AdamW(0.1, amsgrad=True): 0xF3470F85,
    md.Average(): 0xBAE73560,
    md.Momentum(0.1, momentum=0, weight_decay=0.03): 0xFCA82838,
    md.Momentum(0.1, momentum=0, form="keras", weight_decay=0.03): 0x4E3D258B,
    md.Ftrl(0.1, l1_regularization_strength=0.1, l2_shrinkage_regularization_strength=0.1, beta=0.1): 0x5A39C1E0,
    md.Ftrl(0.1, learning_rate_power=-1): 0xA8168C8E,
    md.FedAdam(0.1): 0x93AF8ECE,
    md.Yogi(0.1, tau=0.5): 0x4BF3E427,
    md.RMSprop(0.1, weight_decay=0.03): 0xE4B336CB,
    md.RMSprop(0.1, momentum=0.9): 0xBB730819,
    md.RMSprop(0.1, centered=True): 0x50ACBD10,
    md.RMSprop(0.1, momentum=0.9, centered=True): 0x0D46ED40,
    md.Lion(0.1, weight_decay=0.03): 0x833A5358,
}
SIZE = 1001


def state_after_steps(rule):
    update = kernels.for_rule(kernels.update_dense, rule.kernel)
    state = np.zeros(SIZE * (1 + rule.slots), np.float32)
    for step in range(1, 6):
        grad = np.float32((np.arange(SIZE) * 37 * step % 101 - 50) / 7)
        grad[::10] *= np.float32(1e-39)  # Their slots are subnormal.
        update(np.float32([0.7, *rule.numbers(rule.lr, step)]), state, SIZE, 0, grad, grad[:0])
    return state


@pytest.mark.parametrize("rule", CHECKSUMS, ids=lambda rule: rule.kernel)
def test_a_replayed_update_gives_the_bits_that_it_always_gave(rule):
    assert zlib.crc32(state_after_steps(rule)) == CHECKSUMS[rule]


def test_each_formula_reads_as_many_slots_and_numbers_as_its_rule_has():
    of_rules = {rule.kernel: (rule.slots, len(rule.numbers(0.1, 1))) for rule in CHECKSUMS}
    assert {name: (formula.slots, formula.numbers) for name, formula in FORMULAS.items()} == of_rules


@pytest.mark.parametrize("name", ["momentum", "amsgrad", "yogi", "lion", "centered_rmsprop_with_momentum"])
def test_the_loop_over_a_formula_is_vectorised(name):
    cached = kernels.for_rule(kernels.update_dense, name)
    update = kernels.numba.njit(**kernels._OPTIONS)(cached.py_func)  # Code from the cache cannot be inspected.
    empty = np.zeros(0, np.float32)
    update(empty, empty, 0, 0, empty, empty)
    code = update.inspect_llvm(update.signatures[0])
    assert "fsub <" in code


def test_the_xla_process_does_not_load_numba():
    program = "import sys, momentumd_server.devices.xla_child; print('jax' in sys.modules, 'numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["True", "False"]
