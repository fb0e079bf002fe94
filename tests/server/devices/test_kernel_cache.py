import numpy as np
import pytest

import momentumd as md
from momentumd_server.devices import kernels


@pytest.mark.parametrize(("rule", "expected"), [(md.Momentum(0.25), 0.5), (md.Adagrad(0.25), 0.75), (md.Average(), -1)])
def test_each_rule_finds_its_own_kernel_in_the_cache(rule, expected):
    for _ in range(2):
        update = kernels.for_rule.__wrapped__(kernels.update_dense, rule.kernel)  # Anew, as in another process.
        state, grad = np.float32([1, 0]), np.float32([2])
        update(np.float32([1, *rule.numbers(0.25, 1)]), state, 1, 0, grad, grad[:0])
        assert state[0] == pytest.approx(expected)
    assert update.stats.cache_hits and not update.stats.cache_misses
