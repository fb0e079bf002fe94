"""The CPU back end. Small work runs on the event loop, where it costs less than a thread hop; the rest on threads."""

import asyncio
import functools
import importlib
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby
from typing import Any, TypeVar, cast

import numpy as np

from momentumd_common import dtypes
from momentumd_common.dtypes import Array, DType
from momentumd_common.rules import Momentum
from momentumd_server.concurrency import uninterrupted
from momentumd_server.devices.host_memory import Planes
from momentumd_server.devices.pieces import batches, split
from momentumd_server.devices.work import Block, Call, Progress, RawMomentum, Update, Work, output_of

T = TypeVar("T")

QUICK_BYTES_MAX = 2 << 20  # About a third of a millisecond.
_JOB_BYTES = 4 << 20
_JOB_BYTES_LEAST = 512 << 10
_JOBS_FOR_A_THREAD = 4  # So that the threads finish together, and the start of a reply can leave early.


def _variant(work: Work) -> tuple[object, ...]:
    """What selects a compiled kernel."""
    kind = work.rule.kernel if isinstance(work, Update) else type(work)
    return kind, work.block.dtype, work.data.dtype, work.ids is None


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    """`name` is such as `keyed.find`, for a function of `keyed_calls`. Call it first on a thread."""
    module, _, function = name.partition(".")
    return cast(Callable[..., Any], getattr(importlib.import_module(f"{__package__}.{module}_calls"), function))


class CpuBackend:
    def __init__(self, threads: int | None = None) -> None:
        self._thread_count = threads or min(len(os.sched_getaffinity(0)), 16)
        self._threads = ThreadPoolExecutor(self._thread_count, "kernel")
        # Kernels that have run once. The first call of any other loads or compiles it, and must not stall the loop.
        self._warm: set[tuple[object, ...]] = set()

    @functools.cached_property
    def _calls(self) -> Any:
        """First used on a thread, so that the daemon serves while Numba is imported."""
        return importlib.import_module("momentumd_server.devices.cpu_calls")

    async def warm_up(self) -> None:
        """Loads the kernels that nearly every run needs."""
        block, data = await self.allocate(0, dtypes.FLOAT32, 1, 1, 2), np.zeros(1, np.float32)
        await self.is_moderate(data)
        await self.run([Update(block, 0, None, data, Momentum(0.0), 0.0)])

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def allocate(
        self, unit: int, dtype: DType, size: int, width: int, planes: int, has_row_slots: bool = False
    ) -> Block:
        block = Block(self, dtype, size, width, planes, None, has_row_slots)
        block.memory = Planes(block)
        return block

    async def with_new_slots(self, block: Block, planes: int, has_row_slots: bool = False) -> Block:
        new = await self.allocate(0, block.dtype, block.size, block.width, planes, has_row_slots)
        await self.copy([(new.memory.planes[0], block.memory.planes[0])])
        return new

    def free(self, block: Block) -> None:
        """Its memory goes with the last reference, which a running kernel may hold."""

    def quick_calls(self, work: Sequence[Work]) -> list[Call] | None:
        """None unless all of it is fit to run on the event loop."""
        size_bytes = 0
        for each in work:
            size_bytes += each.data.nbytes + 8192  # What a call costs, in bytes that could have been processed.
            if size_bytes > QUICK_BYTES_MAX or each.block.backend is not self or _variant(each) not in self._warm:
                return None
        return list(map(self._calls.call_for, work))

    async def run(self, work: Sequence[Work], progress: Progress | None = None) -> None:
        for has_output, items in groupby(work, key=lambda each: output_of(each) is not None):
            jobs = self._jobs(list(items))
            sizes = (sum(piece.data.nbytes for piece in job) for job in jobs)
            finished = _in_order(sizes, progress) if has_output and progress else None
            await self._spread([functools.partial(self._perform_all, job) for job in jobs], finished)
        self._warm.update(map(_variant, work))

    async def copy(self, pairs: Sequence[tuple[Array, Array]], progress: Progress | None = None) -> None:
        """Copies each second array to the first, which has its dtype."""
        size_bytes = 0
        for target, _ in pairs:
            size_bytes += target.nbytes
        if size_bytes <= QUICK_BYTES_MAX:
            for target, source in pairs:
                target[:] = source
            return
        byte_pairs = [(target.view(dtypes.BYTE), source.view(dtypes.BYTE)) for target, source in pairs]
        pieces = [
            (target[at : at + _JOB_BYTES], source[at : at + _JOB_BYTES])
            for target, source in byte_pairs
            for at in range(0, target.size, _JOB_BYTES)
        ]
        finished = _in_order((target.size for target, _ in pieces), progress) if progress else None
        await self._spread([functools.partial(np.copyto, *piece) for piece in pieces], finished)

    async def is_moderate(self, data: Array) -> bool:
        variant = ("moderate", data.dtype)
        if data.nbytes <= QUICK_BYTES_MAX and variant in self._warm:
            return bool(self._calls.is_moderate(data))
        count = 2 * _JOB_BYTES // data.itemsize
        parts = [data[at : at + count] for at in range(0, data.size or 1, count)]
        verdicts = await self._spread([functools.partial(self._call, "is_moderate", part) for part in parts])
        self._warm.add(variant)
        return all(verdicts)

    async def blend(self, pairs: Sequence[tuple[Array, Array]], share: float, scale: float = 1.0) -> None:
        """Makes each first array the mean of itself and `scale` times the second, which has that share."""
        jobs = [
            functools.partial(self._call, "blend", mean[at : at + count], grad[at : at + count], share, scale)
            for mean, grad in pairs
            for count in [_JOB_BYTES // mean.itemsize]
            for at in range(0, mean.size, count)
        ]
        await self._spread(jobs)

    async def merge_rows(self, ids: Array, data: Array, sum_as: DType | None) -> tuple[Array, Array]:
        variant = ("merge", data.dtype, sum_as is None)
        if data.nbytes + ids.nbytes <= QUICK_BYTES_MAX and variant in self._warm:
            return cast(tuple[Array, Array], self._calls.merge_rows(ids, data, sum_as))
        # A repeated id takes the path that a later request may need, so that it is compiled now.
        repeat = functools.partial(self._call, "merge_rows", np.zeros(2, np.int64), np.zeros(2, data.dtype), sum_as)
        merged, _ = await self._spread([functools.partial(self._call, "merge_rows", ids, data, sum_as), repeat])
        self._warm.add(variant)
        return cast(tuple[Array, Array], merged)

    async def draw(
        self, out: Array, normal: bool, scale: float, key: int, width: int, first_row: int, row_step: int
    ) -> None:
        rows = max(_JOB_BYTES // (width * out.itemsize), 1)
        parts = [
            (out[row * width :][: rows * width], first_row + row * row_step)
            for row in range(0, out.size // width, rows)
        ]
        await self._spread(
            [
                functools.partial(self._call, "draw", part, normal, scale, key, width, row, row_step)
                for part, row in parts
            ]
        )

    async def on_thread_if_large(self, size_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        if size_bytes <= QUICK_BYTES_MAX:
            return function(*arguments)
        return (await self._spread([functools.partial(function, *arguments)]))[0]

    async def call(self, name: str, variant: Hashable, size_bytes: int, *arguments: Any) -> Any:
        """Runs the function of that `name`, which touches about so many bytes. `variant` selects its kernels."""
        if size_bytes <= QUICK_BYTES_MAX and (name, variant) in self._warm:
            return _function(name)(*arguments)
        (result,) = await self._spread([lambda: _function(name)(*arguments)])
        self._warm.add((name, variant))
        return result

    async def call_in_parts(
        self,
        name: str,
        variant: Hashable,
        size_bytes: int,
        count: int,
        arguments_for: Callable[[int, int], Sequence[Any]],
    ) -> None:
        """As `call`, for `count` items that threads can share. It asks for the arguments for each start and stop."""
        if size_bytes <= QUICK_BYTES_MAX:
            await self.call(name, variant, size_bytes, *arguments_for(0, count))
            return
        step = -(-count // min(size_bytes // _JOB_BYTES_LEAST, _JOBS_FOR_A_THREAD * self._thread_count))
        parts = [arguments_for(start, min(start + step, count)) for start in range(0, count, step)]
        await self._spread([functools.partial(lambda part: _function(name)(*part), part) for part in parts])
        self._warm.add((name, variant))

    def _jobs(self, work: Sequence[Work]) -> list[list[Work]]:
        share_bytes = sum(each.data.nbytes for each in work) // (_JOBS_FOR_A_THREAD * self._thread_count)
        job_bytes = min(max(share_bytes, _JOB_BYTES_LEAST), _JOB_BYTES)
        pieces: list[Work] = []
        for each in work:
            in_turn = type(each) is RawMomentum and each.ids is not None
            pieces += [each] if in_turn else split(each, job_bytes)
        return list(batches(pieces, job_bytes))

    def _call(self, name: str, *arguments: Any) -> Any:
        return _function(f"cpu.{name}")(*arguments)

    def _perform_all(self, pieces: Sequence[Work]) -> None:
        for piece in pieces:
            self._calls.call_for(piece)()

    async def _spread(self, jobs: Sequence[Callable[[], T]], finished: Callable[[int], None] | None = None) -> list[T]:
        """Runs jobs on the threads, each taking the next that is left. `finished` is called on the loop."""
        loop = asyncio.get_running_loop()
        results: dict[int, T] = {}
        waiting = iter(list(enumerate(jobs)))

        def drain() -> None:
            for index, job in waiting:
                results[index] = job()
                if finished:
                    loop.call_soon_threadsafe(finished, index)

        drains = [loop.run_in_executor(self._threads, drain) for _ in range(min(self._thread_count, len(jobs)))]
        for outcome in await uninterrupted(asyncio.gather(*drains, return_exceptions=True)):
            if outcome is not None:
                raise outcome
        return [results[index] for index in range(len(jobs))]


def _in_order(sizes: Iterable[int], progress: Progress) -> Callable[[int], None]:
    """Jobs finish in any order; only the unbroken run from the first one can be sent."""
    ends = list(accumulate(sizes))
    early: set[int] = set()
    first_unfinished = 0

    def finished(index: int) -> None:
        nonlocal first_unfinished
        early.add(index)
        if index == first_unfinished:
            while first_unfinished in early:
                first_unfinished += 1
            progress(ends[first_unfinished - 1])

    return finished
