"""Compresses a trainer's gradients, and keeps what each has left out for the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from momentumd._objects.group_layout import GroupLayout, Run, Runs
from momentumd._objects.handle import Handle
from momentumd._objects.parts import Parts, cover_of
from momentumd_common import dtypes
from momentumd_common.codecs import GRADIENT_CODECS
from momentumd_common.dtypes import Array
from momentumd_common.exchange import Exchange
from momentumd_common.gradients import is_moderate
from momentumd_common.layout import Manifest
from momentumd_protos.v1.request_pb2 import Op, Span

# What a sparse gradient leaves out waits for many rounds, and is for weights that have moved on. SparseLoCo's.
_KEPT_OF_RESIDUAL = {"sparse": 0.95}


@dataclass(eq=False)
class Compressed:
    """One gradient as it is sent, however often. It shares no memory with its caller."""

    spans: dict[str, list[tuple[Span, Array]]] = field(default_factory=dict)  # By task, each with its bytes.
    residuals: list[tuple[Array, Array]] = field(default_factory=list)  # Each part, and what it is to become.

    def exchanges(self, group: Handle) -> list[Exchange]:
        exchanges = []
        for task, spans in self.spans.items():
            exchange, op = group.new_op(task, Op.STAGE)
            for span, data in spans:
                exchange.write_span(op, span, data)
            exchanges.append(exchange)
        return exchanges

    def note_applied(self) -> None:
        residuals, self.residuals = self.residuals, []
        for part, left_out in residuals:
            part[...] = left_out


class Compressor:
    def __init__(self, layout: GroupLayout) -> None:
        self._layout = layout
        self._residuals: dict[tuple[str, int], Array] = {}  # By trainer and bucket. Pages that are never used are free.

    def residual(self, trainer: str, name: str) -> Array:
        """Returns a tensor's, flat, and not a copy."""
        place = self._layout.places[name]
        return self._of_bucket(trainer, place.bucket)[place.start : place.stop]

    def compress(self, manifest: Manifest, flats: Mapping[str, Array], trainer: str) -> Compressed:
        compression = manifest.spec.compression or ""
        codec, kept = GRADIENT_CODECS[compression], np.float32(_KEPT_OF_RESIDUAL.get(compression, 1))
        runs = Runs(self._layout, flats.cover if isinstance(flats, Parts) else cover_of(flats, {}), narrow=False)
        compressed = Compressed({task: [] for task in manifest.shards_by_task})
        for index, shard in enumerate(manifest.shards):
            for run in runs.of(shard):
                span = Span(shard=index, start=run.start, count=run.count, is_value=run.is_value)
                span.dtype = dtypes.NUMBER[run.dtype]
                data = None
                if manifest.spec.compresses(shard.bucket) and not run.is_value and codec.is_worthwhile(run.count):
                    residual = self._of_bucket(trainer, shard.bucket)[shard.start + run.start :][: run.count]
                    total = _gathered(flats, run, dtypes.FLOAT32)
                    total += residual if kept == 1 else kept * residual
                    if is_moderate(total):  # Anything else is for the task to judge.
                        data, span.coding = codec.encode(total), codec.coding
                        for start, piece in codec.decoded(data, run.count):
                            total[start : start + piece.size] -= piece
                        compressed.residuals.append((residual, total))
                compressed.spans[shard.task].append((span, _gathered(flats, run, run.dtype) if data is None else data))
        return compressed

    def _of_bucket(self, trainer: str, bucket: int) -> Array:
        if (trainer, bucket) not in self._residuals:
            self._residuals[trainer, bucket] = np.zeros(self._layout.spec.buckets[bucket].size, np.float32)
        return self._residuals[trainer, bucket]


def _gathered(flats: Mapping[str, Array], run: Run, dtype: dtypes.DType) -> Array:
    return np.concatenate([flats[name][part] for _, name, part in run.pieces], dtype=dtype, casting="unsafe")
