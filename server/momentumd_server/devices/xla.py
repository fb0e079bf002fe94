"""The XLA back end, as the daemon sees it: one child process, for as long as that lives."""

import asyncio
import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from momentumd_common import dtypes
from momentumd_common.dtypes import BYTE, Array, DType
from momentumd_common.errors import DataLoss, Error, FailedPrecondition, ResourceExhausted
from momentumd_common.regions import Region, aligned
from momentumd_common.rules import Rule
from momentumd_server.devices.hardware import Platform
from momentumd_server.devices.pieces import batches, split
from momentumd_server.devices.traced import TRACES
from momentumd_server.devices.work import Block, Progress, RawMomentum, Read, Update, Work, Write

WINDOW_BYTES = 128 << 20  # The most that is staged on a device for one call, whatever the size of a request.
RESERVE_BYTES = 768 << 20  # Kept back from a real device's memory, for the pieces of the calls in flight.
START_TIMEOUT_S = 100.0
ANSWER_TIMEOUT_S = 300.0  # A driver that hangs counts as one that has crashed.
CHANNELS = 2  # Calls in flight: one can be copied while another runs.
_PIECE_BYTES = WINDOW_BYTES - 256
ROW_BYTES_MAX = _PIECE_BYTES - 8


class XlaBackend:
    def __init__(self, device_type: str, platform: Platform, launch: bool = True) -> None:
        """Without `launch` it stands for a process that has already ended."""
        self.device_type = device_type
        self._channels: queue.LifoQueue[tuple[Connection, Region]] = queue.LifoQueue()
        self._threads = ThreadPoolExecutor(CHANNELS, f"xla-{device_type}")
        self._keys = itertools.count()
        self._freeing: set[Future[str]] = set()
        self.is_recovering = False  # Then a block existed before, and may take the reserve if it must.
        self._process: subprocess.Popen[bytes] | None = None
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        if launch:
            self._launch(device_type, platform)
        else:
            self.exited.set_result(0)

    def _launch(self, device_type: str, platform: Platform) -> None:
        pairs = [socket.socketpair() for _ in range(CHANNELS)]
        regions = [Region(WINDOW_BYTES) for _ in pairs]
        fds = [(theirs.fileno(), region.fd) for (_, theirs), region in zip(pairs, regions, strict=True)]
        # Naming the platform keeps JAX from falling back to the CPU; it would also narrow float64 unasked.
        settings = {"JAX_PLATFORMS": platform.name, "JAX_ENABLE_X64": "1"}
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "momentumd_server.devices.xla_child",
                platform.name,
                json.dumps(fds),
                str(RESERVE_BYTES if platform.shares_memory else 0),
                device_type,
            ],
            env={**os.environ, **platform.environment, **settings},
            pass_fds=[fd for pair in fds for fd in pair],
            stdin=subprocess.DEVNULL,
            stdout=2,
        )
        for (ours, theirs), region in reversed(list(zip(pairs, regions, strict=True))):
            theirs.close()
            self._channels.put((Connection(ours.detach()), region))
        threading.Thread(
            target=self._report_exit, args=(self._process, asyncio.get_running_loop()), daemon=True
        ).start()

    async def started(self) -> list[dict[str, Any]]:
        """The `kind` and `free_bytes` of each physical device."""
        try:
            greeting = await asyncio.wait_for(self._in_thread(self._greeting), START_TIMEOUT_S)
        except TimeoutError:
            greeting = {"error": f"no answer in {START_TIMEOUT_S:g} s"}
        if "error" in greeting:
            await self.end()
            raise FailedPrecondition(
                f"the {self.device_type} did not start: {greeting['error']}", "DEVICE_START_FAILED"
            )
        if TRACES:
            await self._in_thread(self._call, {"op": "define", "traces": TRACES})
        return list(greeting["devices"])

    async def try_rule(self, unit: int, rule: Rule, dtype: DType) -> str:
        """Compiles a rule, and returns what went wrong, or nothing. No block is touched, so a failure loses none."""
        call = {"op": "try", "unit": unit, "dtype": dtypes.NUMBER[dtype], "rule": rule.kernel, "planes": 1 + rule.slots}
        return str(await self._in_thread(self._call, call | {"numbers": 1 + len(rule.numbers(rule.lr, 1))}))

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        self._threads.shutdown(wait=False)

    async def end(self) -> None:
        """Returns when the process has gone, and so holds no device."""
        self.kill()
        await asyncio.shield(self.exited)

    async def allocate(self, unit: int, dtype: DType, size: int, width: int, planes: int) -> Block:
        block = Block(self, dtype, size, width, planes, next(self._keys))
        call = {"unit": unit, "dtype": dtypes.NUMBER[dtype], "size": size, "width": width, "planes": planes}
        call |= {"block": block.memory, "recovering": self.is_recovering}
        if self._freeing:  # The accounts count that memory as free already.
            await self._in_thread(wait, self._freeing.copy())
        if error := await self._in_thread(self._call, {"op": "allocate", **call}):
            raise ResourceExhausted(f"the {self.device_type} refused {block.nbytes} bytes: {error}", "OUT_OF_MEMORY")
        return block

    async def with_new_slots(self, block: Block, planes: int) -> Block:
        if error := await self._in_thread(self._call, {"op": "slots", "block": block.memory, "planes": planes}):
            raise self._failed(error)
        return replace(block, planes=planes)

    def free(self, block: Block) -> None:
        with suppress(RuntimeError):  # The process has been ended.
            freeing = self._threads.submit(self._call, {"op": "free", "block": block.memory})
            self._freeing.add(freeing)
            freeing.add_done_callback(self._freeing.discard)

    async def run(self, work: Sequence[Work], progress: Progress | None = None) -> None:
        pieces = (piece for each in _with_reads_apart(work) for piece in split(each, _PIECE_BYTES))
        await self._in_thread(self._run, list(batches(pieces, WINDOW_BYTES)))

    async def _in_thread(self, function: Any, *arguments: Any) -> Any:
        try:
            running = self._threads.submit(function, *arguments)
        except RuntimeError:
            raise self._lost() from None
        return await asyncio.wrap_future(running)

    def _report_exit(self, process: subprocess.Popen[bytes], loop: asyncio.AbstractEventLoop) -> None:
        status = process.wait()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self.exited.set_result, status)

    def _failed(self, error: str) -> Error:
        self.kill()  # A failed program destroys the arrays that were donated to it.
        return DataLoss(f"the {self.device_type} failed, and its variables are lost: {error}", "DEVICE_LOST")

    def _lost(self) -> Error:
        return DataLoss(
            f"the process that held the {self.device_type} has ended, and its variables are lost", "DEVICE_LOST"
        )

    def _greeting(self) -> Any:
        channel = self._channels.get()
        try:
            return json.loads(channel[0].recv_bytes())
        except (EOFError, OSError):
            return {"error": "its process exited; see the log above"}
        finally:
            self._channels.put(channel)

    def _ask(self, connection: Connection, calls: list[dict[str, Any]]) -> str:
        try:
            connection.send_bytes(json.dumps(calls).encode())
            if not connection.poll(ANSWER_TIMEOUT_S):
                raise self._failed(f"it gave no answer in {ANSWER_TIMEOUT_S:g} s")
            return str(json.loads(connection.recv_bytes()).get("error", ""))
        except (EOFError, OSError):
            raise self._lost() from None

    def _call(self, call: dict[str, Any]) -> str:
        channel = self._channels.get()
        try:
            return self._ask(channel[0], [call])
        finally:
            self._channels.put(channel)

    def _run(self, all_batches: Sequence[Sequence[Work]]) -> None:
        connection, region = channel = self._channels.get()
        try:
            for batch in all_batches:
                calls = list(_staged(batch, region.memory))
                if error := self._ask(connection, calls):
                    if all(type(each) is Read for batch in all_batches for each in batch):
                        raise Error(f"reading from the {self.device_type} failed: {error}", "DEVICE_FAILED")
                    raise self._failed(error)
                for each, call in zip(batch, calls, strict=True):
                    if type(each) is Read:
                        each.data.view(BYTE)[:] = region.memory[call["at"] : call["at"] + each.data.nbytes]
        finally:
            self._channels.put(channel)


def _with_reads_apart(work: Sequence[Work]) -> Iterator[Work]:
    for each in work:
        if not each.data.size:
            continue
        if type(each) is Update and each.out is not None:
            yield replace(each, out=None)
            yield Read(each.block, each.start, None, each.out)
        else:
            yield each


def _staged(batch: Sequence[Work], window: Array) -> Iterator[dict[str, Any]]:
    """Copies a batch's inputs to the window, and describes its calls."""
    end = 0

    def stage(array: Array, is_input: bool) -> int:
        nonlocal end
        at = aligned(end)
        end = at + array.nbytes
        if is_input:
            window[at:end] = array.view(BYTE)
        return at

    for each in batch:
        call = {"block": each.block.memory, "start": each.start, "count": each.data.size}
        call |= {"dtype": dtypes.NUMBER[each.data.dtype], "at": stage(each.data, type(each) is not Read)}
        if each.ids is not None:
            call |= {"rows": each.ids.size, "ids_at": stage(each.ids, True)}
        if isinstance(each, Read | Write):
            call |= {"op": "read" if type(each) is Read else "write", "plane": each.plane}
        elif isinstance(each, RawMomentum):
            numbers = [(number.real, number.imag) for number in (each.lr, each.momentum)]
            call |= {"op": "raw", "accum": each.accum.memory, "numbers": numbers, "nesterov": each.nesterov}
        else:
            call |= {
                "op": "update",
                "rule": each.rule.kernel,
                "numbers": [each.scale, *each.rule.numbers(each.lr, each.step)],
            }
        yield call
