from momentumd_protos.v1 import config_pb2 as _config_pb2
from momentumd_protos.v1 import manifest_pb2 as _manifest_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Coding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PLAIN: _ClassVar[Coding]
    INT8: _ClassVar[Coding]
    INT4: _ClassVar[Coding]
    TOP_64: _ClassVar[Coding]
    TOP_128: _ClassVar[Coding]
PLAIN: Coding
INT8: Coding
INT4: Coding
TOP_64: Coding
TOP_128: Coding

class Rate(_message.Message):
    __slots__ = ("bucket", "lr", "scale")
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    bucket: int
    lr: float
    scale: float
    def __init__(self, bucket: _Optional[int] = ..., lr: _Optional[float] = ..., scale: _Optional[float] = ...) -> None: ...

class Contribution(_message.Message):
    __slots__ = ("trainer", "ticket", "base", "weight", "rates", "names", "shares", "share", "zero_fill", "fragments", "turns_missed")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    ZERO_FILL_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    TURNS_MISSED_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    ticket: str
    base: int
    weight: float
    rates: _containers.RepeatedCompositeFieldContainer[Rate]
    names: bytes
    shares: int
    share: int
    zero_fill: bool
    fragments: int
    turns_missed: int
    def __init__(self, trainer: _Optional[str] = ..., ticket: _Optional[str] = ..., base: _Optional[int] = ..., weight: _Optional[float] = ..., rates: _Optional[_Iterable[_Union[Rate, _Mapping]]] = ..., names: _Optional[bytes] = ..., shares: _Optional[int] = ..., share: _Optional[int] = ..., zero_fill: bool = ..., fragments: _Optional[int] = ..., turns_missed: _Optional[int] = ...) -> None: ...

class RoundOp(_message.Message):
    __slots__ = ("action", "contribution", "cluster_def", "attempt", "may_be_counted", "counted", "hold", "awaits", "has_no_turn", "fragments")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        LOOK: _ClassVar[RoundOp.Action]
        ENTER: _ClassVar[RoundOp.Action]
        COUNT: _ClassVar[RoundOp.Action]
        AWAIT: _ClassVar[RoundOp.Action]
        ATTACH: _ClassVar[RoundOp.Action]
    LOOK: RoundOp.Action
    ENTER: RoundOp.Action
    COUNT: RoundOp.Action
    AWAIT: RoundOp.Action
    ATTACH: RoundOp.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_DEF_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MAY_BE_COUNTED_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    AWAITS_FIELD_NUMBER: _ClassVar[int]
    HAS_NO_TURN_FIELD_NUMBER: _ClassVar[int]
    FRAGMENTS_FIELD_NUMBER: _ClassVar[int]
    action: RoundOp.Action
    contribution: Contribution
    cluster_def: _config_pb2.ClusterDef
    attempt: int
    may_be_counted: bool
    counted: _containers.RepeatedCompositeFieldContainer[Contribution]
    hold: bool
    awaits: bool
    has_no_turn: bool
    fragments: int
    def __init__(self, action: _Optional[_Union[RoundOp.Action, str]] = ..., contribution: _Optional[_Union[Contribution, _Mapping]] = ..., cluster_def: _Optional[_Union[_config_pb2.ClusterDef, _Mapping]] = ..., attempt: _Optional[int] = ..., may_be_counted: bool = ..., counted: _Optional[_Iterable[_Union[Contribution, _Mapping]]] = ..., hold: bool = ..., awaits: bool = ..., has_no_turn: bool = ..., fragments: _Optional[int] = ...) -> None: ...

class RoundMove(_message.Message):
    __slots__ = ("action", "object_id", "revision", "attempt", "contribution", "folded", "share", "version", "counted", "revised", "cluster_def", "scale")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FOLD: _ClassVar[RoundMove.Action]
        MEASURE: _ClassVar[RoundMove.Action]
        PREPARE: _ClassVar[RoundMove.Action]
        COMMIT: _ClassVar[RoundMove.Action]
        REVISE: _ClassVar[RoundMove.Action]
        WEIGH: _ClassVar[RoundMove.Action]
    FOLD: RoundMove.Action
    MEASURE: RoundMove.Action
    PREPARE: RoundMove.Action
    COMMIT: RoundMove.Action
    REVISE: RoundMove.Action
    WEIGH: RoundMove.Action
    ACTION_FIELD_NUMBER: _ClassVar[int]
    OBJECT_ID_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    FOLDED_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    REVISED_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_DEF_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    action: RoundMove.Action
    object_id: str
    revision: int
    attempt: int
    contribution: Contribution
    folded: int
    share: float
    version: int
    counted: _containers.RepeatedCompositeFieldContainer[Contribution]
    revised: _manifest_pb2.Manifest
    cluster_def: _config_pb2.ClusterDef
    scale: float
    def __init__(self, action: _Optional[_Union[RoundMove.Action, str]] = ..., object_id: _Optional[str] = ..., revision: _Optional[int] = ..., attempt: _Optional[int] = ..., contribution: _Optional[_Union[Contribution, _Mapping]] = ..., folded: _Optional[int] = ..., share: _Optional[float] = ..., version: _Optional[int] = ..., counted: _Optional[_Iterable[_Union[Contribution, _Mapping]]] = ..., revised: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., cluster_def: _Optional[_Union[_config_pb2.ClusterDef, _Mapping]] = ..., scale: _Optional[float] = ...) -> None: ...

class MoveReply(_message.Message):
    __slots__ = ("version", "squared_norm", "received_bytes", "sent_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SQUARED_NORM_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    squared_norm: float
    received_bytes: int
    sent_bytes: int
    def __init__(self, version: _Optional[int] = ..., squared_norm: _Optional[float] = ..., received_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ...) -> None: ...

class UpdateReport(_message.Message):
    __slots__ = ("version", "norm", "gradients", "clipped", "staleness", "received_bytes", "sent_bytes", "is_leap")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_LEAP_FIELD_NUMBER: _ClassVar[int]
    version: int
    norm: float
    gradients: int
    clipped: int
    staleness: int
    received_bytes: int
    sent_bytes: int
    is_leap: bool
    def __init__(self, version: _Optional[int] = ..., norm: _Optional[float] = ..., gradients: _Optional[int] = ..., clipped: _Optional[int] = ..., staleness: _Optional[int] = ..., received_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., is_leap: bool = ...) -> None: ...

class TrainerReport(_message.Message):
    __slots__ = ("name", "counted", "late", "missed", "clipped", "share", "behind_s")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    CLIPPED_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    BEHIND_S_FIELD_NUMBER: _ClassVar[int]
    name: str
    counted: int
    late: int
    missed: int
    clipped: int
    share: float
    behind_s: float
    def __init__(self, name: _Optional[str] = ..., counted: _Optional[int] = ..., late: _Optional[int] = ..., missed: _Optional[int] = ..., clipped: _Optional[int] = ..., share: _Optional[float] = ..., behind_s: _Optional[float] = ...) -> None: ...

class RoundState(_message.Message):
    __slots__ = ("version", "arrived", "missing", "size", "open_s", "trouble", "age_s", "trainers")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OPEN_S_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    version: int
    arrived: _containers.RepeatedScalarFieldContainer[str]
    missing: _containers.RepeatedScalarFieldContainer[str]
    size: int
    open_s: float
    trouble: str
    age_s: float
    trainers: _containers.RepeatedCompositeFieldContainer[TrainerReport]
    def __init__(self, version: _Optional[int] = ..., arrived: _Optional[_Iterable[str]] = ..., missing: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ..., open_s: _Optional[float] = ..., trouble: _Optional[str] = ..., age_s: _Optional[float] = ..., trainers: _Optional[_Iterable[_Union[TrainerReport, _Mapping]]] = ...) -> None: ...

class RoundReply(_message.Message):
    __slots__ = ("verdict", "state", "lease_s", "times_late", "attempt", "next_attempt")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        WAIT: _ClassVar[RoundReply.Verdict]
        UPLOAD: _ClassVar[RoundReply.Verdict]
        COUNTED: _ClassVar[RoundReply.Verdict]
        APPLIED: _ClassVar[RoundReply.Verdict]
        LATE: _ClassVar[RoundReply.Verdict]
        VOID: _ClassVar[RoundReply.Verdict]
        UNKNOWN: _ClassVar[RoundReply.Verdict]
        ENDED: _ClassVar[RoundReply.Verdict]
    WAIT: RoundReply.Verdict
    UPLOAD: RoundReply.Verdict
    COUNTED: RoundReply.Verdict
    APPLIED: RoundReply.Verdict
    LATE: RoundReply.Verdict
    VOID: RoundReply.Verdict
    UNKNOWN: RoundReply.Verdict
    ENDED: RoundReply.Verdict
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    TIMES_LATE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    NEXT_ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    verdict: RoundReply.Verdict
    state: RoundState
    lease_s: float
    times_late: int
    attempt: int
    next_attempt: int
    def __init__(self, verdict: _Optional[_Union[RoundReply.Verdict, str]] = ..., state: _Optional[_Union[RoundState, _Mapping]] = ..., lease_s: _Optional[float] = ..., times_late: _Optional[int] = ..., attempt: _Optional[int] = ..., next_attempt: _Optional[int] = ...) -> None: ...

class ClosedRounds(_message.Message):
    __slots__ = ("version", "attempt", "applied", "unknown_below")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_BELOW_FIELD_NUMBER: _ClassVar[int]
    version: int
    attempt: int
    applied: _containers.RepeatedCompositeFieldContainer[Contribution]
    unknown_below: int
    def __init__(self, version: _Optional[int] = ..., attempt: _Optional[int] = ..., applied: _Optional[_Iterable[_Union[Contribution, _Mapping]]] = ..., unknown_below: _Optional[int] = ...) -> None: ...
