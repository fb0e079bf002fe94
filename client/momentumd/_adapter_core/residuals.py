"""A trainer's residuals in a checkpoint.

Those of a fragment are out of date once it has had another round, which may have spent them. So they are saved with a
digest of the values that the fragment started from.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from momentumd._adapter_core.fingerprint import digest_of
from momentumd._adapter_core.fragments import Fragment
from momentumd._adapter_core.packing import Unpacker, packed
from momentumd._adapter_core.replica import Replica
from momentumd_common.dtypes import BYTE, FLOAT32, Array

_DIGEST_BYTES = 16


def start_of(replica: Replica, fragment: Fragment) -> bytes:
    return digest_of(replica.received[name][window] for name, window in fragment.items())


class Residuals:
    def __init__(self, replica: Replica, fragments: Sequence[Fragment]) -> None:
        self._replica = replica
        self._live = replica.link.residuals(replica.link.in_stored_order(replica.stepped))
        self._fragments = fragments if self._live else ()
        self.size_bytes = _DIGEST_BYTES * len(self._fragments) + sum(each.nbytes for each in self._live.values())

    def packed(self, flying: Fragment, before: Mapping[str, Array]) -> Array:
        """A fragment that is `flying` may be spending its residuals, so those from `before` it left stand in."""
        arrays = dict(self._live)
        for name in before.keys() & arrays.keys():
            arrays[name] = arrays[name].copy()
            arrays[name][flying[name]] = before[name]
        starts = [np.frombuffer(start_of(self._replica, each), BYTE) for each in self._fragments]
        return packed([*starts, *arrays.values()])

    def unpacked(self, unpacker: Unpacker) -> tuple[list[bytes], dict[str, Array]]:
        starts = [unpacker.take(_DIGEST_BYTES, BYTE).tobytes() for _ in self._fragments]
        return starts, {name: unpacker.take(each.size, FLOAT32) for name, each in self._live.items()}

    def load(self, data: Array) -> None:
        starts, saved = self.unpacked(Unpacker(data))
        for start, fragment in zip(starts, self._fragments, strict=True):
            is_current = start == start_of(self._replica, fragment)
            for name in fragment.keys() & saved.keys():
                self._live[name][fragment[name]] = saved[name][fragment[name]] if is_current else 0
