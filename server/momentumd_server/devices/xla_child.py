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
from typing import Any, cast

import jax
import numpy as np

from momentumd_common import dtypes
from momentumd_common.dtypes import Array
from momentumd_common.regions import map_sealed
from momentumd_server.devices import gpu_driver
from momentumd_server.devices import xla_programs as programs
from momentumd_server.devices.traced import TRACES, Trace
from momentumd_server.devices.xla_pieces import Layout, Part, real_dtype
from momentumd_server.devices.xla_room import Room

_TRIAL_SIZE = 128


@dataclass
class DeviceBlock:
    room: Room
    layout: Layout
    planes: programs.Planes
    lock: threading.Lock = field(default_factory=threading.Lock)  # The daemon may give up on a read, and go on.

    def put(self, arrays: Any) -> Any:
        """Copies a program's inputs to the device beforehand, so that the program itself needs no memory."""
        return self.room.finish(jax.device_put, arrays, self.room.device)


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
    def __init__(self, platform: str, device_type: str, reserve_bytes: int) -> None:
        self._platform = platform
        self._device_type = device_type
        self._rooms = [Room(device, reserve_bytes) for device in jax.local_devices(backend=platform)]
        self._blocks: dict[int, DeviceBlock] = {}

    def describe(self) -> list[dict[str, Any]]:
        devices = [room.device for room in self._rooms]
        return [{"kind": device.device_kind, "free_bytes": self._free_bytes(device)} for device in devices]

    def _free_bytes(self, device: Any) -> int:
        if self._platform in ("cuda", "rocm"):
            return gpu_driver.free_bytes(self._platform, device.local_hardware_id)
        stats = device.memory_stats() or {}
        return int(stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0))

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
                elif call["op"] == "define":
                    TRACES.update({kernel: Trace(*each) for kernel, each in call["traces"].items()})
                elif call["op"] == "try":
                    self._try_rule(call)
                else:
                    self._perform(call, window)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:500]}
        return {}

    def _allocate(self, call: dict[str, Any]) -> None:
        room, dtype = self._rooms[call["unit"]], dtypes.from_number(call["dtype"])
        layout = Layout.of(self._device_type, dtype, call["size"], call["width"])

        def allocate() -> programs.Planes:
            return tuple(room.zeros(layout.shape, real_dtype(dtype)) for _ in range(call["planes"]))

        planes = room.finish(allocate) if call["recovering"] else room.beside_reserve(allocate)
        self._blocks[call["block"]] = DeviceBlock(room, layout, planes)

    def _try_rule(self, call: dict[str, Any]) -> None:
        dtype = real_dtype(dtypes.from_number(call["dtype"]))
        room = self._rooms[call["unit"]]
        plane, k = (_described(room, (size,), dtype) for size in (_TRIAL_SIZE, call["numbers"]))
        programs.steps_in_place(call["rule"], (plane,) * call["planes"], plane, k)

    def _renew_slots(self, block: DeviceBlock, planes: int) -> None:
        with block.lock:
            block.planes = block.planes[:1]
            for _ in range(planes - 1):
                block.planes += (block.room.finish(block.room.zeros, block.layout.shape, block.planes[0].dtype),)

    def _perform(self, call: dict[str, Any], window: Array) -> None:
        given = dtypes.from_number(call["dtype"])
        data = np.frombuffer(window.data, given, call["count"], call["at"]).view(real_dtype(given))
        start = call["start"] * given.itemsize // data.itemsize
        ids = np.frombuffer(window.data, np.int64, call["rows"], call["ids_at"]) if "rows" in call else None
        blocks = [self._blocks[call[key]] for key in ("block", "accum") if key in call]
        with ExitStack() as held:
            for block in blocks:
                held.enter_context(block.lock)
            block = blocks[0]
            if call["op"] == "read":
                _read(block, call["plane"], start, ids, data)
            elif call["op"] == "write":
                _write(block, call["plane"], start, ids, data)
            elif call["op"] == "update":
                k = np.array(call["numbers"], block.planes[0].dtype)
                block.planes = _step(block, block.planes, start, ids, data, k, programs.apply_rule, call["rule"])
            else:
                numbers = [complex(*pair) if given.kind == "c" else pair[0] for pair in call["numbers"]]
                k = np.array(numbers).astype(given)
                planes = block.planes[:1] + blocks[1].planes[:1]
                for turn_ids, grad in _turns(ids, data):
                    planes = _step(block, planes, start, turn_ids, grad, k, programs.raw_momentum, call["nesterov"])
                block.planes, blocks[1].planes = planes[:1], planes[1:]


def _read(block: DeviceBlock, plane: int, start: int, ids: Array | None, data: Array) -> None:
    for piece in block.layout.pieces(start, data.size, ids):
        found = block.room.finish(programs.read, block.planes[plane], piece.part, piece.size, data.dtype)
        data[piece.of_data] = np.asarray(found)[piece.wanted]
        del found  # Or it would be there beside the next piece.


def _write(block: DeviceBlock, plane: int, start: int, ids: Array | None, data: Array) -> None:
    planes = list(block.planes)
    for piece in block.layout.pieces(start, data.size, ids):
        planes[plane] = block.room.finish(programs.write, planes[plane], *block.put((piece.part, piece.padded(data))))
    block.planes = tuple(planes)


def _described(room: Room, shape: tuple[int, ...], dtype: Any) -> Any:
    there = jax.sharding.SingleDeviceSharding(room.device)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=there)  # type: ignore[no-untyped-call]


def _can_step_whole(block: DeviceBlock, planes: programs.Planes, grad: Array, k: Array, choice: Any) -> bool:
    # With complex numbers, an element depends on its neighbour, and XLA would keep copies.
    if grad.size != block.layout.size or k.dtype.kind == "c":
        return False
    if choice not in TRACES:
        return True
    plane, *inputs = (_described(block.room, each.shape, each.dtype) for each in (planes[0], grad, k))
    return programs.steps_in_place(choice, (plane,) * len(planes), *inputs)


def _step(
    block: DeviceBlock,
    planes: programs.Planes,
    start: int,
    ids: Array | None,
    grad: Array,
    k: Array,
    step: programs.Step,
    choice: Any,
) -> programs.Planes:
    """Gives the planes that take the place of `planes`, which are laid out as those of `block` are."""
    finish = block.room.finish

    def step_piece(planes: programs.Planes, part: Part, *inputs: jax.Array) -> programs.Planes:
        changed = finish(programs.step_part, planes, part, *inputs, step, choice)
        return tuple(finish(programs.write, plane, part, data) for plane, data in zip(planes, changed, strict=True))

    if ids is None and _can_step_whole(block, planes, grad, k, choice):
        return cast(programs.Planes, finish(programs.step_whole, planes, *block.put((grad, k)), step, choice))
    for piece in block.layout.pieces(start, grad.size, ids):
        planes = step_piece(planes, *block.put((piece.part, piece.padded(grad), k)))
    return planes


def _exit_with(parent_pid: int) -> None:
    """A closed socket usually ends this process first, but not while a driver holds every other thread."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(0)


def main(platform: str, channels: str, reserve_bytes: str, device_type: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # One sent to the whole group is the daemon's to act on.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(os.getppid(),)).start()
    pairs = [(Connection(socket_fd), map_sealed(memory_fd)) for socket_fd, memory_fd in json.loads(channels)]
    try:
        executor = Executor(platform, device_type, int(reserve_bytes))
        pairs[0][0].send_bytes(json.dumps({"devices": executor.describe()}).encode())
    except Exception as error:
        pairs[0][0].send_bytes(json.dumps({"error": " ".join(f"{error}".split())[:500] or repr(error)}).encode())
        os._exit(1)
    for pair in pairs[1:]:
        threading.Thread(target=executor.serve, args=pair).start()
    executor.serve(*pairs[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
