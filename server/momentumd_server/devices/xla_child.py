"""The process that holds a task's GPUs, or its TPUs.

It is a process apart because an exit surely gives a TPU back, and because a crash in a driver must not end the
daemon. The daemon sends JSON over sockets, and tensors through the shared memory that goes with each socket.
"""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from momentumd_protos import dtypes
from momentumd_protos.dtypes import Array
from momentumd_protos.regions import map_sealed
from momentumd_server.devices import xla_programs as programs

_PART_SIZE_LEAST = 16


@dataclass
class DeviceBlock:
    device: Any
    size: int
    width: int
    planes: programs.Planes
    lock: threading.Lock = field(default_factory=threading.Lock)  # The daemon may give up on a read, and go on.


def _zeros(device: Any, dtype: Any, size: int, count: int) -> programs.Planes:
    with jax.default_device(device):
        return tuple(jnp.zeros(size, dtype, device=device).block_until_ready() for _ in range(count))


def _padded_size(count: int) -> int:
    return max(_PART_SIZE_LEAST, 1 << (count - 1).bit_length())


def _locate(block: DeviceBlock, start: int, count: int, ids: Array | None) -> tuple[programs.Part, int, int]:
    """The part to work on, its size, and where the wanted elements start in it."""
    if ids is not None:
        starts = np.full(_padded_size(ids.size), block.size)
        starts[: ids.size] = ids * block.width
        return programs.Rows(starts), starts.size * block.width, 0
    size = min(_padded_size(count), block.size)
    base = min(start, block.size - size)
    return programs.Window(base, start - base, start - base + count), size, start - base


def _turns(ids: Array | None, data: Array) -> Iterator[tuple[Array | None, Array]]:
    """Splits rows so that no id repeats within a turn, and the repeats of an id keep their order."""
    if ids is None:
        yield ids, data
        return
    order = np.argsort(ids, kind="stable")
    turn = np.arange(ids.size) - np.searchsorted(ids[order], ids[order])
    by_turn = order[np.argsort(turn, kind="stable")]
    for chosen in np.split(by_turn, np.cumsum(np.bincount(turn))[:-1]):
        yield ids[chosen], data.reshape(ids.size, -1)[chosen].ravel()


class Executor:
    def __init__(self, platform: str) -> None:
        self._devices = jax.local_devices(backend=platform)
        self._blocks: dict[int, DeviceBlock] = {}

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"kind": device.device_kind, "memory_bytes": (device.memory_stats() or {}).get("bytes_limit", 0)}
            for device in self._devices
        ]

    def serve(self, connection: Connection, window: Array) -> None:
        while True:
            try:
                calls = json.loads(connection.recv_bytes())
                connection.send_bytes(json.dumps(self._answer(calls, window)).encode())
            except (EOFError, OSError):
                os._exit(0)

    def _answer(self, calls: list[dict[str, Any]], window: Array) -> dict[str, Any]:
        try:
            for call in calls:
                if call["op"] == "allocate":
                    self._allocate(call)
                elif call["op"] == "slots":
                    self._renew_slots(self._blocks[call["block"]], call["planes"])
                elif call["op"] == "free":
                    self._blocks.pop(call["block"], None)
                else:
                    self._perform(call, window)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:500]}
        return {}

    def _allocate(self, call: dict[str, Any]) -> None:
        device, dtype = self._devices[call["unit"]], dtypes.from_number(call["dtype"])
        planes = _zeros(device, dtype, call["size"], call["planes"])
        self._blocks[call["block"]] = DeviceBlock(device, call["size"], call["width"], planes)

    def _renew_slots(self, block: DeviceBlock, planes: int) -> None:
        with block.lock:
            block.planes = block.planes[:1]
            block.planes += _zeros(block.device, block.planes[0].dtype, block.size, planes - 1)

    def _perform(self, call: dict[str, Any], window: Array) -> None:
        data = np.frombuffer(window.data, dtypes.from_number(call["dtype"]), call["count"], call["at"])
        ids = np.frombuffer(window.data, np.int64, call["rows"], call["ids_at"]) if "rows" in call else None
        blocks = [self._blocks[call[key]] for key in ("block", "accum") if key in call]
        with ExitStack() as held:
            for block in blocks:
                held.enter_context(block.lock)
            block = blocks[0]
            if call["op"] == "read":
                part, size, offset = _locate(block, call["start"], data.size, ids)
                found = programs.read(block.planes[call["plane"]], part, size, data.dtype)
                data[:] = np.asarray(found)[offset : offset + data.size]
                return
            for turn_ids, turn_data in _turns(ids, data) if call["op"] == "raw" else [(ids, data)]:
                self._change(call, blocks, turn_ids, turn_data)
            # Until it has run, a program may still be reading the window.
            jax.block_until_ready([block.planes for block in blocks])  # type: ignore[no-untyped-call]

    def _change(self, call: dict[str, Any], blocks: list[DeviceBlock], ids: Array | None, data: Array) -> None:
        block = blocks[0]
        part, size, offset = _locate(block, call["start"], data.size, ids)
        if size > data.size:
            data = np.concatenate([np.zeros(offset, data.dtype), data, np.zeros(size - offset - data.size, data.dtype)])
        elif ids is None and size == block.size and call["op"] != "write":  # A write must copy, not adopt, its input.
            part = None
        given = jax.device_put(data, block.device)
        dtype = block.planes[0].dtype
        if call["op"] == "write":
            planes = list(block.planes)
            planes[call["plane"]] = programs.write(planes[call["plane"]], part, given)
            block.planes = tuple(planes)
        elif call["op"] == "update":
            k = np.array(call["numbers"], np.finfo(dtype).dtype)
            block.planes = programs.update(block.planes, part, given, k, call["rule"])
        else:
            k = np.array([complex(*pair) if dtype.kind == "c" else pair[0] for pair in call["numbers"]]).astype(dtype)
            var, accum = programs.raw_momentum((block.planes[0], blocks[1].planes[0]), part, given, k, call["nesterov"])
            block.planes, blocks[1].planes = (var,), (accum,)


def _exit_with(parent_pid: int) -> None:
    """A closed socket usually ends this process first, but not while a driver holds every other thread."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(0)


def main(platform: str, channels: str, _device_type: str) -> None:
    """The device type is only there to be seen in the process list."""
    for number in (signal.SIGINT, signal.SIGTERM):  # One sent to the whole group is the daemon's to act on.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(os.getppid(),)).start()
    pairs = [(Connection(socket_fd), map_sealed(memory_fd)) for socket_fd, memory_fd in json.loads(channels)]
    try:
        executor = Executor(platform)
        pairs[0][0].send_bytes(json.dumps({"devices": executor.describe()}).encode())
    except Exception as error:
        pairs[0][0].send_bytes(json.dumps({"error": " ".join(f"{error}".split())[:500] or repr(error)}).encode())
        os._exit(1)
    for pair in pairs[1:]:
        threading.Thread(target=executor.serve, args=pair).start()
    executor.serve(*pairs[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
