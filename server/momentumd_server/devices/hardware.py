"""Finds accelerators without loading a driver, and says how a process is confined to the right ones."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


@dataclass(frozen=True)
class Platform:
    """What an XLA process is started with."""

    name: str  # As JAX knows it: cuda, rocm, tpu or cpu.
    environment: Mapping[str, str]


def emulated(count: int) -> Platform:
    return Platform("cpu", {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"})


def find_gpus(chosen: Sequence[int] | None) -> Platform | None:
    """`chosen` counts among the GPUs that this process inherits; the platform will see only those."""
    if any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists():
        name, variable = "cuda", "CUDA_VISIBLE_DEVICES"
    elif Path("/dev/kfd").exists():
        name, variable = "rocm", "HIP_VISIBLE_DEVICES"
    else:
        return None
    inherited = os.environ.get(variable)
    if not _allowed(name, "gpu") or (inherited is not None and inherited.strip() in ("", "-1", "NoDevFiles")):
        return None
    # JAX would otherwise take three quarters of the memory at once, and allow no more.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"}
    if chosen is not None:
        ids = dict(enumerate(inherited.split(","))) if inherited else {index: str(index) for index in chosen}
        environment[variable] = ",".join(ids.get(index, "-1") for index in chosen)
    return Platform(name, environment)


def find_tpus() -> Platform | None:
    chips = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            chips += vendor == _GOOGLE_PCI_VENDOR and model in _TPU_PCI_DEVICES
    if not chips or not _allowed("tpu"):
        return None
    # One host of a pod, started alone, would wait for the others without end.
    alone = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": _CHIP_BOUNDS.get(chips, f"1,{chips},1")}
    return Platform("tpu", {key: os.environ.get(key, value) for key, value in alone.items()})


def has_software(platform: Platform) -> bool:
    needed = {"cpu": "jax", "tpu": "libtpu"}.get(platform.name, "jax_plugins")
    return all(importlib.util.find_spec(name) for name in ("jax", needed))


def _allowed(*names: str) -> bool:
    """An operator who sets JAX_PLATFORMS means it for this process too."""
    listed = os.environ.get("JAX_PLATFORMS", "")
    return not listed or any(name in listed.lower().split(",") for name in names)
