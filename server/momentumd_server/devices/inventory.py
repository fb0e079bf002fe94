"""The devices of one task, from its configuration and the hardware that is there."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from momentumd_protos.errors import FailedPrecondition, InvalidArgument, NotFound
from momentumd_protos.names import TaskName
from momentumd_server.config import DeviceOptions, LogicalGpu, plan_gpus, visible_gpus
from momentumd_server.core.ledger import Ledger
from momentumd_server.core.lifecycle import Event, State, after
from momentumd_server.devices import hardware
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.hardware import Platform
from momentumd_server.devices.xla import STAGING_RESERVE_BYTES, XlaBackend

log = logging.getLogger(__name__)

_EXTRAS = {"cpu": "xla", "cuda": "cuda", "tpu": "tpu"}


@dataclass(frozen=True)
class Emulation:
    counts: Mapping[str, int] = field(default_factory=dict)  # By device type.
    memory_bytes: int = 1 << 30  # Of each device.


@dataclass(eq=False)
class Accelerator:
    """All of a task's GPUs, or all of its TPUs: they share one process."""

    type: str
    platform: Platform
    backend: XlaBackend  # A new one after each restart.
    state: State = State.READY

    def on(self, event: Event) -> None:
        self.state = after(self.state, event)


@dataclass(eq=False)
class Device:
    name: str
    type: str
    index: int
    ledger: Ledger  # The CPUs share the host's.
    description: str
    accelerator: Accelerator | None = None
    unit: int = 0  # Which physical device of the accelerator.
    used_bytes: int = 0  # This device's part of `ledger.used_bytes`.

    @property
    def emulated(self) -> bool:
        return self.accelerator is not None and self.accelerator.platform.name == "cpu"

    @property
    def state(self) -> State:
        return self.accelerator.state if self.accelerator else State.READY

    def __str__(self) -> str:
        return f"{self.name} (emulated)" if self.emulated else self.name

    def charge(self, size_bytes: int, what: object) -> None:
        self.ledger.charge(size_bytes, what, str(self))
        self.used_bytes += size_bytes

    def refund(self, size_bytes: int) -> None:
        self.ledger.refund(size_bytes)
        self.used_bytes -= size_bytes


def choose_platforms(options: DeviceOptions, emulation: Emulation) -> dict[str, Platform]:
    """Starts nothing, and touches no device."""
    platforms = {}
    for device_type, wanted in (("GPU", options.gpu_count), ("TPU", options.tpu_count)):
        if wanted == 0:
            continue
        required = device_type in emulation.counts or (device_type == "GPU" and options.requires_gpu)
        if device_type in emulation.counts:
            count = emulation.counts[device_type]
            platform = hardware.emulated(count) if count else None
        else:
            platform = hardware.find_gpus(visible_gpus(options)) if device_type == "GPU" else hardware.find_tpus()
        if platform and not hardware.has_software(platform):
            extra = _EXTRAS.get(platform.name)
            fix = f"install momentumd with its [{extra}] extra" if extra else f"install JAX for {platform.name}"
            if required:
                raise FailedPrecondition(f"the {device_type} needs JAX; {fix}", "NO_XLA")
            log.warning("this host has a %s, which is not used; to use it, %s", device_type, fix)
        elif platform:
            platforms[device_type] = platform
    if "GPU" not in platforms:
        plan_gpus(options, [])
    elif platforms["GPU"].name == "cpu":
        plan_gpus(options, [emulation.memory_bytes] * emulation.counts["GPU"])
    return platforms


class Inventory:
    def __init__(self, task: TaskName, options: DeviceOptions, memory_bytes: int, cpu_threads: int | None) -> None:
        self._task = task
        self._options = options
        self.host = CpuBackend(cpu_threads)
        self.host_ledger = Ledger(memory_bytes)
        self.accelerators: dict[str, Accelerator] = {}
        self.devices = [
            Device(task.device("CPU", index), "CPU", index, self.host_ledger, "host memory")
            for index in range(options.cpu_count)
        ]

    async def start_accelerators(self, emulation: Emulation, released_tpus: Sequence[tuple[int, str]] = ()) -> None:
        """`released_tpus` are the limits and descriptions of TPUs that were shut down. They are not taken again."""
        for device_type, platform in choose_platforms(self._options, emulation).items():
            state = State.RELEASED if device_type == "TPU" and released_tpus else State.READY
            backend = XlaBackend(device_type, platform, launch=state is State.READY)
            self.accelerators[device_type] = Accelerator(device_type, platform, backend, state)
        for accelerator in self.accelerators.values():
            if accelerator.state is State.READY:
                self._add_devices(accelerator, await accelerator.backend.started(), emulation)
                continue
            for index, (limit_bytes, kind) in enumerate(released_tpus):
                name = self._task.device("TPU", index)
                self.devices.append(Device(name, "TPU", index, Ledger(limit_bytes), kind, accelerator, index))

    async def close(self) -> None:
        self.host.close()
        await asyncio.gather(*(each.backend.end() for each in self.accelerators.values()))

    def find(self, device_type: str, index: int) -> Device:
        for device in self.devices:
            if (device.type, device.index) == (device_type, index):
                return device
        raise NotFound(f"{self._task} has no device {device_type}:{index}", "UNKNOWN_DEVICE")

    def _add_devices(self, accelerator: Accelerator, units: list[dict[str, Any]], emulation: Emulation) -> None:
        is_emulated = accelerator.platform.name == "cpu"
        memory = [
            emulation.memory_bytes if is_emulated else each["memory_bytes"] - STAGING_RESERVE_BYTES for each in units
        ]
        if min(memory) <= 0:
            raise FailedPrecondition(f"a {accelerator.type} reports too little memory to use", "DEVICE_START_FAILED")
        if accelerator.type == "TPU":
            plan = [LogicalGpu(unit, size) for unit, size in enumerate(memory)][: self._options.tpu_count]
        elif is_emulated or (chosen := visible_gpus(self._options)) is None:
            plan = plan_gpus(self._options, memory)
        else:
            plan = self._plan_confined(chosen, memory)
        for index, logical in enumerate(plan):
            kind = "emulated on XLA's CPU platform" if is_emulated else units[logical.physical]["kind"]
            name = self._task.device(accelerator.type, index)
            self.devices.append(
                Device(name, accelerator.type, index, Ledger(logical.limit_bytes), kind, accelerator, logical.physical)
            )

    def _plan_confined(self, chosen: tuple[int, ...], memory: list[int]) -> list[LogicalGpu]:
        """The process sees only the chosen GPUs, and numbers them from zero."""
        if len(memory) < len(chosen):
            raise InvalidArgument(
                f"visible_device_list names GPU {chosen[len(memory)]}, which is not there", "GPU_MISSING"
            )
        by_physical = dict(zip(chosen, memory, strict=False))
        plan = plan_gpus(self._options, [by_physical.get(index, 0) for index in range(max(chosen) + 1)])
        return [LogicalGpu(chosen.index(each.physical), each.limit_bytes) for each in plan]
