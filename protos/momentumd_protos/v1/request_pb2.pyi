from momentumd_protos.v1 import manifest_pb2 as _manifest_pb2
from momentumd_protos.v1 import rounds_pb2 as _rounds_pb2
from momentumd_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Span(_message.Message):
    __slots__ = ("shard", "start", "count", "dtype", "at", "ids_at", "plane", "is_value", "bags", "is_weighted", "part", "coding", "change")
    class Part(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VALUES: _ClassVar[Span.Part]
        CHANGED_ROWS: _ClassVar[Span.Part]
        CHANGED_IDS: _ClassVar[Span.Part]
        GONE_KEYS: _ClassVar[Span.Part]
    VALUES: Span.Part
    CHANGED_ROWS: Span.Part
    CHANGED_IDS: Span.Part
    GONE_KEYS: Span.Part
    SHARD_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    IDS_AT_FIELD_NUMBER: _ClassVar[int]
    PLANE_FIELD_NUMBER: _ClassVar[int]
    IS_VALUE_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    IS_WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    CODING_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    shard: int
    start: int
    count: int
    dtype: _tensor_pb2.DataType
    at: int
    ids_at: int
    plane: int
    is_value: bool
    bags: int
    is_weighted: bool
    part: Span.Part
    coding: _rounds_pb2.Coding
    change: int
    def __init__(self, shard: _Optional[int] = ..., start: _Optional[int] = ..., count: _Optional[int] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., at: _Optional[int] = ..., ids_at: _Optional[int] = ..., plane: _Optional[int] = ..., is_value: bool = ..., bags: _Optional[int] = ..., is_weighted: bool = ..., part: _Optional[_Union[Span.Part, str]] = ..., coding: _Optional[_Union[_rounds_pb2.Coding, str]] = ..., change: _Optional[int] = ...) -> None: ...

class HeldChange(_message.Message):
    __slots__ = ("number", "mark", "spans", "version", "stamp")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    number: int
    mark: int
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    version: int
    stamp: int
    def __init__(self, number: _Optional[int] = ..., mark: _Optional[int] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., version: _Optional[int] = ..., stamp: _Optional[int] = ...) -> None: ...

class HeldQuery(_message.Message):
    __slots__ = ("mark",)
    MARK_FIELD_NUMBER: _ClassVar[int]
    mark: int
    def __init__(self, mark: _Optional[int] = ...) -> None: ...

class HeldReport(_message.Message):
    __slots__ = ("mark", "changes")
    MARK_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    mark: int
    changes: _containers.RepeatedCompositeFieldContainer[HeldChange]
    def __init__(self, mark: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[HeldChange, _Mapping]]] = ...) -> None: ...

class ChangeMark(_message.Message):
    __slots__ = ("log", "epoch")
    LOG_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    log: str
    epoch: int
    def __init__(self, log: _Optional[str] = ..., epoch: _Optional[int] = ...) -> None: ...

class ChangeReport(_message.Message):
    __slots__ = ("mark", "is_whole", "shards", "version")
    class Shard(_message.Message):
        __slots__ = ("shard", "rows", "gone", "ranges")
        SHARD_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        GONE_FIELD_NUMBER: _ClassVar[int]
        RANGES_FIELD_NUMBER: _ClassVar[int]
        shard: int
        rows: int
        gone: int
        ranges: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, shard: _Optional[int] = ..., rows: _Optional[int] = ..., gone: _Optional[int] = ..., ranges: _Optional[_Iterable[int]] = ...) -> None: ...
    MARK_FIELD_NUMBER: _ClassVar[int]
    IS_WHOLE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    mark: ChangeMark
    is_whole: bool
    shards: _containers.RepeatedCompositeFieldContainer[ChangeReport.Shard]
    version: int
    def __init__(self, mark: _Optional[_Union[ChangeMark, _Mapping]] = ..., is_whole: bool = ..., shards: _Optional[_Iterable[_Union[ChangeReport.Shard, _Mapping]]] = ..., version: _Optional[int] = ...) -> None: ...

class Fill(_message.Message):
    __slots__ = ("kind", "scale", "key")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NORMAL: _ClassVar[Fill.Kind]
        UNIFORM: _ClassVar[Fill.Kind]
    NORMAL: Fill.Kind
    UNIFORM: Fill.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    kind: Fill.Kind
    scale: float
    key: int
    def __init__(self, kind: _Optional[_Union[Fill.Kind, str]] = ..., scale: _Optional[float] = ..., key: _Optional[int] = ...) -> None: ...

class RawMomentum(_message.Message):
    __slots__ = ("accum_id", "accum_seen_version", "lr", "momentum", "lr_imag", "momentum_imag", "use_nesterov", "accum_seen_stamp")
    ACCUM_ID_FIELD_NUMBER: _ClassVar[int]
    ACCUM_SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    LR_IMAG_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_IMAG_FIELD_NUMBER: _ClassVar[int]
    USE_NESTEROV_FIELD_NUMBER: _ClassVar[int]
    ACCUM_SEEN_STAMP_FIELD_NUMBER: _ClassVar[int]
    accum_id: str
    accum_seen_version: int
    lr: float
    momentum: float
    lr_imag: float
    momentum_imag: float
    use_nesterov: bool
    accum_seen_stamp: int
    def __init__(self, accum_id: _Optional[str] = ..., accum_seen_version: _Optional[int] = ..., lr: _Optional[float] = ..., momentum: _Optional[float] = ..., lr_imag: _Optional[float] = ..., momentum_imag: _Optional[float] = ..., use_nesterov: bool = ..., accum_seen_stamp: _Optional[int] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ("kind", "object_id", "seen_version", "writes", "reads", "by_rows", "lr", "newer_than", "raw", "fill", "manifest", "version", "seen_stamp", "rates", "base_version", "round", "closes_round", "steps", "check_only", "tasks", "revision", "finishes", "cut", "reads_state", "changes", "clock_s", "held")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        READ: _ClassVar[Op.Kind]
        UPDATE: _ClassVar[Op.Kind]
        ASSIGN: _ClassVar[Op.Kind]
        RAW_MOMENTUM: _ClassVar[Op.Kind]
        LOAD: _ClassVar[Op.Kind]
        CREATE: _ClassVar[Op.Kind]
        DROP: _ClassVar[Op.Kind]
        CONFIGURE: _ClassVar[Op.Kind]
        STAGE: _ClassVar[Op.Kind]
        ROUND: _ClassVar[Op.Kind]
        REMOVE: _ClassVar[Op.Kind]
        EXPIRE: _ClassVar[Op.Kind]
    READ: Op.Kind
    UPDATE: Op.Kind
    ASSIGN: Op.Kind
    RAW_MOMENTUM: Op.Kind
    LOAD: Op.Kind
    CREATE: Op.Kind
    DROP: Op.Kind
    CONFIGURE: Op.Kind
    STAGE: Op.Kind
    ROUND: Op.Kind
    REMOVE: Op.Kind
    EXPIRE: Op.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    OBJECT_ID_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    READS_FIELD_NUMBER: _ClassVar[int]
    BY_ROWS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    NEWER_THAN_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    FILL_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SEEN_STAMP_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CLOSES_ROUND_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    READS_STATE_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    CLOCK_S_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    kind: Op.Kind
    object_id: str
    seen_version: int
    writes: _containers.RepeatedCompositeFieldContainer[Span]
    reads: _containers.RepeatedCompositeFieldContainer[Span]
    by_rows: bool
    lr: float
    newer_than: int
    raw: RawMomentum
    fill: Fill
    manifest: _manifest_pb2.Manifest
    version: int
    seen_stamp: int
    rates: _containers.RepeatedCompositeFieldContainer[_rounds_pb2.Rate]
    base_version: int
    round: _rounds_pb2.RoundOp
    closes_round: bool
    steps: _containers.RepeatedScalarFieldContainer[int]
    check_only: bool
    tasks: int
    revision: int
    finishes: bool
    cut: str
    reads_state: bool
    changes: ChangeMark
    clock_s: float
    held: HeldQuery
    def __init__(self, kind: _Optional[_Union[Op.Kind, str]] = ..., object_id: _Optional[str] = ..., seen_version: _Optional[int] = ..., writes: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., reads: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., by_rows: bool = ..., lr: _Optional[float] = ..., newer_than: _Optional[int] = ..., raw: _Optional[_Union[RawMomentum, _Mapping]] = ..., fill: _Optional[_Union[Fill, _Mapping]] = ..., manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., version: _Optional[int] = ..., seen_stamp: _Optional[int] = ..., rates: _Optional[_Iterable[_Union[_rounds_pb2.Rate, _Mapping]]] = ..., base_version: _Optional[int] = ..., round: _Optional[_Union[_rounds_pb2.RoundOp, _Mapping]] = ..., closes_round: bool = ..., steps: _Optional[_Iterable[int]] = ..., check_only: bool = ..., tasks: _Optional[int] = ..., revision: _Optional[int] = ..., finishes: bool = ..., cut: _Optional[str] = ..., reads_state: bool = ..., changes: _Optional[_Union[ChangeMark, _Mapping]] = ..., clock_s: _Optional[float] = ..., held: _Optional[_Union[HeldQuery, _Mapping]] = ...) -> None: ...

class UpdateId(_message.Message):
    __slots__ = ("client", "number", "oldest_unfinished", "age_s", "tasks", "after_stamp", "attempt")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OLDEST_UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    AFTER_STAMP_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    client: str
    number: int
    oldest_unfinished: int
    age_s: float
    tasks: int
    after_stamp: int
    attempt: int
    def __init__(self, client: _Optional[str] = ..., number: _Optional[int] = ..., oldest_unfinished: _Optional[int] = ..., age_s: _Optional[float] = ..., tasks: _Optional[int] = ..., after_stamp: _Optional[int] = ..., attempt: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("ops", "update", "payload_bytes", "timeout_s", "check_only")
    OPS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[Op]
    update: UpdateId
    payload_bytes: int
    timeout_s: float
    check_only: bool
    def __init__(self, ops: _Optional[_Iterable[_Union[Op, _Mapping]]] = ..., update: _Optional[_Union[UpdateId, _Mapping]] = ..., payload_bytes: _Optional[int] = ..., timeout_s: _Optional[float] = ..., check_only: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("code", "reason", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    reason: str
    message: str
    def __init__(self, code: _Optional[str] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("versions", "failure", "stamps", "round", "revisions", "horizon", "steps", "keyed", "spare_bytes", "changes", "held")
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    REVISIONS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    SPARE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    failure: Failure
    stamps: _containers.RepeatedScalarFieldContainer[int]
    round: _rounds_pb2.RoundReply
    revisions: _containers.RepeatedScalarFieldContainer[int]
    horizon: RetryHorizon
    steps: _containers.RepeatedScalarFieldContainer[int]
    keyed: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.KeyedState]
    spare_bytes: int
    changes: ChangeReport
    held: HeldReport
    def __init__(self, versions: _Optional[_Iterable[int]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., stamps: _Optional[_Iterable[int]] = ..., round: _Optional[_Union[_rounds_pb2.RoundReply, _Mapping]] = ..., revisions: _Optional[_Iterable[int]] = ..., horizon: _Optional[_Union[RetryHorizon, _Mapping]] = ..., steps: _Optional[_Iterable[int]] = ..., keyed: _Optional[_Iterable[_Union[_manifest_pb2.KeyedState, _Mapping]]] = ..., spare_bytes: _Optional[int] = ..., changes: _Optional[_Union[ChangeReport, _Mapping]] = ..., held: _Optional[_Union[HeldReport, _Mapping]] = ...) -> None: ...

class RetryHorizon(_message.Message):
    __slots__ = ("stamp", "forgotten_stamp", "forgotten_ago_s")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_STAMP_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_AGO_S_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    forgotten_stamp: int
    forgotten_ago_s: float
    def __init__(self, stamp: _Optional[int] = ..., forgotten_stamp: _Optional[int] = ..., forgotten_ago_s: _Optional[float] = ...) -> None: ...
