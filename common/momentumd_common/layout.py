"""What an object is and where its parts live, as plain values. manifest.proto describes each field."""

import enum
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

from momentumd_common import dtypes
from momentumd_common.dtypes import DType
from momentumd_common.errors import InvalidArgument
from momentumd_common.keys import DIM_MAX, ROW_OVERHEAD_BYTES, Keys
from momentumd_common.rounds import COMPRESSIONS, Rounds, checked_count
from momentumd_common.rules import Custom, Rule, trains

NAME_CHARS_MAX = 1024
RANK_MAX = 32
TENSORS_MAX = 100_000
ELEMENTS_MAX = 2**50  # Far above any memory, and low enough that no byte count overflows 64 bits.
DEVICE_TYPES_BY_PREFERENCE = ("GPU", "TPU", "CPU")


class Kind(enum.IntEnum):
    VARIABLE = 1
    GROUP = 2
    TABLE = 3

    def __str__(self) -> str:
        return self.name.lower()


def checked_name(name: object, what: str = "a name") -> str:
    if not isinstance(name, str) or not 0 < len(name) <= NAME_CHARS_MAX:
        raise InvalidArgument(f"{what} must be text of 1 to {NAME_CHARS_MAX} characters, not {name!r:.60}", "BAD_NAME")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} must be valid Unicode, not {name!r:.60}", "BAD_NAME") from None
    return name


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if len(self.shape) > RANK_MAX:
            raise InvalidArgument(f"a tensor has rank {len(self.shape)}; the limit is {RANK_MAX}", "BAD_SHAPE")
        if math.prod(filter(None, self.shape)) > ELEMENTS_MAX or any(length < 0 for length in self.shape):
            raise InvalidArgument(f"no tensor can have the shape {self.shape}", "BAD_SHAPE")

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


class Planar:
    """The shape of a shard as it is stored: `planes` flat arrays, which are the values and then the slots.

    A shard of a table with keys is one plane of bytes, whose rows are records.
    """

    __slots__ = ()

    dtype: DType
    size: int  # Of the first plane.
    width: int  # Elements in a row of that.
    planes: int
    has_row_slots: bool  # Each other plane has one element for each row.

    def plane_width(self, plane: int) -> int:
        return 1 if plane and self.has_row_slots else self.width

    def plane_size(self, plane: int) -> int:
        return self.size // self.width if plane and self.has_row_slots else self.size

    @property
    def row_bytes(self) -> int:
        return sum(map(self.plane_width, range(self.planes))) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return sum(map(self.plane_size, range(self.planes))) * self.dtype.itemsize


@dataclass(frozen=True)
class Extent(Planar):
    dtype: DType
    size: int
    width: int
    planes: int
    has_row_slots: bool = False


@dataclass(frozen=True)
class Bucket:
    """Tensors of one dtype and rule, end to end in one flat array, so that one kernel call updates them all."""

    dtype: DType
    rule: Rule | None
    tensors: tuple[TensorSpec, ...]
    pattern: str = ""

    @cached_property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def planes(self) -> int:
        """Arrays that a device keeps: the values, then the rule's slots."""
        return 1 + (self.rule.slots if self.rule else 0)


@dataclass(frozen=True)
class ObjectSpec:
    kind: Kind
    buckets: tuple[Bucket, ...]
    allow_nonfinite: bool = False
    rounds: Rounds | None = None
    max_staleness: int | None = None
    keys: Keys | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        tensors = [tensor for bucket in self.buckets for tensor in bucket.tensors]
        if not self.buckets or not all(bucket.tensors for bucket in self.buckets):
            raise InvalidArgument(f"a {self.kind} needs at least one tensor", "BAD_SPEC")
        if self.kind is Kind.GROUP:
            names = [name for tensor in tensors for name in (tensor.name, *tensor.aliases)]
            if len(names) > TENSORS_MAX:
                raise InvalidArgument(f"a group has {len(names)} tensors; the limit is {TENSORS_MAX}", "BAD_SPEC")
            if len({checked_name(name, "a tensor's name") for name in names}) < len(names):
                raise InvalidArgument("two tensors of a group have one name", "BAD_SPEC")
        elif tensors[0].aliases:
            raise InvalidArgument(f"a {self.kind} has no aliases", "BAD_SPEC")
        elif len(tensors) > 1:
            raise InvalidArgument(f"a {self.kind} is one tensor, not {len(tensors)}", "BAD_SPEC")
        if self.keys:
            self._check_keyed()
        elif self.kind is Kind.TABLE and (len(tensors[0].shape) != 2 or not tensors[0].size):
            raise InvalidArgument(f"a table needs rows and dim of 1 or more, not {tensors[0].shape}", "BAD_SHAPE")
        for bucket in self.buckets:
            self._check_bucket(bucket)
        if not isinstance(self.rounds, Rounds | None):
            raise InvalidArgument(f"rounds must be a momentumd.Rounds(size), not {self.rounds!r:.60}", "BAD_ROUNDS")
        if self.max_staleness is not None:
            checked_count(self.max_staleness, "max_staleness", 0, 2**62)
        if (self.rounds is not None) + (self.max_staleness is not None) > (self.kind is Kind.GROUP):
            raise InvalidArgument(
                "a group takes either rounds or max_staleness; other objects take neither", "BAD_ROUNDS"
            )
        if self.compression is not None and (self.compression not in COMPRESSIONS or self.kind is not Kind.GROUP):
            raise InvalidArgument(
                f"a group's compression is one of {', '.join(COMPRESSIONS)}, not {self.compression!r:.60}", "BAD_SPEC"
            )

    def compresses(self, bucket: int) -> bool:
        """Whether a bucket travels compressed in rounds. What is averaged, frozen or of higher precision does not."""
        chosen = self.buckets[bucket]
        return bool(self.compression) and trains(chosen.rule) and self.stored_dtype(chosen) == dtypes.FLOAT32

    def _check_keyed(self) -> None:
        if self.kind is not Kind.TABLE or len(self.shape) != 2 or self.shape[0]:
            raise InvalidArgument("only a table takes keys, and then no number of rows; see max_rows", "BAD_SPEC")
        if not 0 < self.shape[1] <= DIM_MAX:
            raise InvalidArgument(f"a table with keys needs a dim of 1 to {DIM_MAX}, not {self.shape[1]}", "BAD_SHAPE")
        if self.stored_dtype(self.buckets[0]) != dtypes.FLOAT32:
            raise InvalidArgument(
                f"a table with keys is float32, float16 or bfloat16, not {self.buckets[0].dtype}", "BAD_DTYPE"
            )

    def _check_bucket(self, bucket: Bucket) -> None:
        if bucket.rule and bucket.rule.is_row_wise and (self.kind is not Kind.TABLE or bucket.dtype.kind == "c"):
            raise InvalidArgument(f"{type(bucket.rule).__name__} is only for tables of real numbers", "BAD_RULE")
        if bucket.size > ELEMENTS_MAX:
            raise InvalidArgument(f"no {self.kind} can have {bucket.size} elements", "BAD_SHAPE")
        if bucket.rule and self.kind is Kind.VARIABLE:
            raise InvalidArgument("a variable has no rule; make a group instead", "BAD_SPEC")
        if (bucket.rule or self.kind is Kind.TABLE) and not dtypes.is_trainable(bucket.dtype):
            what = repr(bucket.tensors[0].name) if self.kind is Kind.GROUP else "the table"
            raise InvalidArgument(f"{what} is {bucket.dtype}, which cannot be trained; use floats", "BAD_DTYPE")

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a variable or table."""
        return self.buckets[0].tensors[0].shape

    @property
    def row_width(self) -> int:
        """Elements in a row, the unit of sparse reads and updates."""
        return 1 if self.kind is Kind.GROUP else math.prod(self.shape[1:])

    @cached_property
    def counts_steps(self) -> bool:
        return any(bucket.rule and bucket.rule.counts_steps for bucket in self.buckets)

    @property
    def custom_rules(self) -> list[Custom]:
        return [bucket.rule for bucket in self.buckets if isinstance(bucket.rule, Custom)]

    @cached_property
    def clips(self) -> bool:
        return any(bucket.rule and bucket.rule.clip_norm is not None for bucket in self.buckets)

    @property
    def has_row_slots(self) -> bool:
        return any(bucket.rule and bucket.rule.is_row_wise for bucket in self.buckets)

    @property
    def needs_cpu(self) -> bool:
        return self.keys is not None or self.has_row_slots

    def has_tensors_of(self, other: "ObjectSpec") -> bool:
        """Whether they differ at most in their rules."""
        ours, theirs = ([(bucket.dtype, bucket.tensors) for bucket in spec.buckets] for spec in (self, other))
        return self.kind is other.kind and ours == theirs and self.keys == other.keys

    def stored_dtype(self, bucket: Bucket) -> DType:
        """Rules work on a float32 master copy of half precision, or small updates would round away."""
        return dtypes.FLOAT32 if dtypes.is_half(bucket.dtype) and self.kind is not Kind.VARIABLE else bucket.dtype

    def bytes_per_element(self, bucket: Bucket) -> int:
        """Of a variable or group."""
        return self.stored_dtype(bucket).itemsize * bucket.planes

    def extent(self, bucket: Bucket, size: int) -> Extent:
        """Of so many of a bucket's elements, in an object with no keys."""
        return Extent(self.stored_dtype(bucket), size, self.row_width, bucket.planes, self.has_row_slots)

    def record_dtype(self, is_counters: bool = False) -> DType:
        """Of a table with keys."""
        assert self.keys
        rule, dim = self.buckets[0].rule, 0 if is_counters else self.row_width
        slots = 0 if is_counters or not rule else rule.slots * (1 if rule.is_row_wise else dim)
        return self.keys.record_dtype(dim, slots)


@dataclass(frozen=True)
class Shard:
    task: str
    device_type: str
    device_index: int
    bucket: int
    start: int
    size: int
    is_counters: bool = False


def table_rows_in_shard(rows: int, shard: int, shards: int) -> int:
    """Rows go round the shards in turn, so that popular ids, which tend to be low, are spread."""
    return len(range(shard, rows, shards))


@dataclass(frozen=True)
class Manifest:
    id: str
    name: str
    spec: ObjectSpec
    shards: tuple[Shard, ...]  # They cover every bucket exactly once, in order.
    registrar: str = ""
    created_ns: int = 0
    restored: bool = False
    revision: int = 0
    slots_revision: int = 0
    terms_revision: int = 0

    def __post_init__(self) -> None:
        checked_name(self.name)
        checked_name(self.id, "an object's id")
        if not self._shards_cover_spec() or any(
            shard.device_type not in DEVICE_TYPES_BY_PREFERENCE for shard in self.shards
        ):
            raise InvalidArgument(f"the shards of {self} do not match its tensors", "BAD_SPEC")
        if self.spec.needs_cpu and (kinds := {shard.device_type for shard in self.shards} - {"CPU"}):
            why = "has keys" if self.spec.keys else "has a row-wise rule"
            raise InvalidArgument(
                f"{self} {why}, so it lives on CPUs, not on a {min(kinds)}; leave `device` out", "DEVICE_MISMATCH"
            )

    def __str__(self) -> str:
        return f"{self.spec.kind} {self.name!r}"

    def _shards_cover_spec(self) -> bool:
        spec, count = self.spec, len(self.shards)
        found = [(shard.bucket, shard.start, shard.size) for shard in self.shards]
        if spec.kind is Kind.VARIABLE:
            return found == [(0, 0, spec.buckets[0].size)]
        if spec.keys:
            own = self.shards[: self.row_shards]
            counters = tuple(replace(each, is_counters=True) for each in own if spec.keys.admit_after > 1)
            has_room = 0 < len(own) <= (spec.keys.max_rows or count)
            return has_room and set(found) == {(0, 0, 0)} and self.shards == own + counters
        if self.row_shards < count:
            return False
        if spec.kind is Kind.TABLE:
            rows, dim = spec.shape
            return count > 0 and found == [(0, 0, table_rows_in_shard(rows, i, count) * dim) for i in range(count)]
        covered: dict[int, int] = {}
        for bucket, start, size in found:
            if start != covered.get(bucket, 0):
                return False
            covered[bucket] = start + size
        return found == sorted(found) and covered == {i: each.size for i, each in enumerate(spec.buckets)}

    @cached_property
    def shards_by_task(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, shard in enumerate(self.shards):
            found.setdefault(shard.task, []).append(index)
        return found

    @cached_property
    def row_shards(self) -> int:
        """How many shards are not counters. They come first."""
        return sum(not shard.is_counters for shard in self.shards)

    def is_layout_of(self, other: "Manifest") -> bool:
        """Whether one can be a revision of the other."""
        ours, theirs = ((each.id, each.name, each.shards, each.registrar, each.created_ns) for each in (self, other))
        return ours == theirs and self.spec.has_tensors_of(other.spec)

    def extent(self, shard: Shard, rows: int = 0) -> Extent:
        """`rows` is for a table with keys."""
        if not self.spec.keys:
            return self.spec.extent(self.spec.buckets[shard.bucket], shard.size)
        record_bytes = self.spec.record_dtype(shard.is_counters).itemsize
        return Extent(dtypes.BYTE, rows * record_bytes, record_bytes, 1)

    def shard_bytes(self, shard: Shard, rows: int = 0) -> int:
        """What it counts against its device's limit. With `max_rows`, a table with keys counts as full."""
        if not (keys := self.spec.keys):
            return self.extent(shard).nbytes
        if keys.max_rows:
            share = -(-keys.max_rows // self.row_shards)
            rows = max(rows, keys.counters_beside(share) if shard.is_counters else share)
        return rows * (self.extent(shard).width + ROW_OVERHEAD_BYTES)
