"""Tries a rule's kernel on memory of its own. An update that is in the journal must not be the first to need it."""

import numpy as np

from momentumd_common.errors import Error
from momentumd_common.layout import Bucket, Kind, ObjectSpec
from momentumd_common.rules import Rule
from momentumd_server.devices.cpu import CpuBackend
from momentumd_server.devices.inventory import Device
from momentumd_server.devices.keyed import KeyedBackend
from momentumd_server.devices.lifecycle import State
from momentumd_server.devices.work import Update

_ERROR_CHARS_MAX = 300


class Trials:
    def __init__(self, host: CpuBackend) -> None:
        self._host = host
        self._passed: set[tuple[object, ...]] = set()

    async def run(self, spec: ObjectSpec, bucket: Bucket, device: Device) -> str:
        """Returns what went wrong, or nothing. The compiler runs on a thread, or in the XLA process."""
        assert bucket.rule
        variant = bucket.rule.kernel, bucket.dtype, spec.kind, spec.keys and spec.keys.storage_dtype, device.type
        if variant in self._passed or device.state is not State.READY:  # Such a device refuses the object anyway.
            return ""
        if device.accelerator:
            error = await device.accelerator.backend.try_rule(device.unit, bucket.rule, spec.stored_dtype(bucket))
        else:
            error = await self._try_on_host(spec, bucket, bucket.rule)
        if not error:
            self._passed.add(variant)
        return " ".join(error.split())[:_ERROR_CHARS_MAX]

    async def _try_on_host(self, spec: ObjectSpec, bucket: Bucket, rule: Rule) -> str:
        try:
            if spec.keys:
                backend = KeyedBackend(self._host, spec.keys, spec.record_dtype())
                no_rows = np.empty(0, np.int64), np.empty(0, bucket.dtype)
                await backend.update(rule, (1.0, *rule.numbers(rule.lr, 1)), 0.0, *no_rows)
            else:
                block = await self._host.allocate(0, spec.stored_dtype(bucket), 1, 1, bucket.planes)
                ids = np.zeros(1, np.int64) if spec.kind is Kind.TABLE else None
                await self._host.run([Update(block, 0, ids, np.zeros(1, bucket.dtype), rule, rule.lr)])
        except Error:
            raise
        except Exception as error:  # Numba's and LLVM's have no common class.
            return f"{type(error).__name__}: {error}"
        return ""
