"""The CPU update against a memory copy of the variable.

The update moves five arrays' worth of memory (it reads three and writes two), and the copy two. The update runs as
the daemon runs it, on its threads; the copy is one `memcpy`.
"""

import asyncio
import statistics
import time

import numpy as np

from benchmarks import resnet
from momentumd import Momentum
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.work import Update

_WARM_UP, _TIMED = 3, 30


async def _measure() -> dict[str, float]:
    size = sum(int(np.prod(shape)) for shape in resnet.resnet50_shapes().values())
    grad = np.random.default_rng(0).standard_normal(size, np.float32)
    copy = np.empty_like(grad)
    backend = CpuBackend()
    block = await backend.allocate(0, grad.dtype, size, 1, 2)
    update = Update(block, 0, None, grad, Momentum(0.01), 0.01)
    kernel_s, copy_s = [], []
    for _ in range(_WARM_UP + _TIMED):
        started = time.perf_counter()
        await backend.run([update])
        between = time.perf_counter()
        np.copyto(copy, block.memory.planes[0])
        kernel_s.append(between - started)
        copy_s.append(time.perf_counter() - between)
    backend.close()
    travelled = sum((1 - 0.9**step) / (1 - 0.9) for step in range(1, _WARM_UP + _TIMED + 1))
    np.testing.assert_allclose(copy, -0.01 * travelled * grad, rtol=1e-4, atol=1e-6)
    return {
        "kernel_ms": 1000 * statistics.median(kernel_s[_WARM_UP:]),
        "copy_ms": 1000 * statistics.median(copy_s[_WARM_UP:]),
    }


def measure() -> dict[str, float]:
    return asyncio.run(_measure())
