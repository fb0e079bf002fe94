from momentumd_protos.v1 import config_pb2 as _config_pb2
from momentumd_protos.v1 import cut_pb2 as _cut_pb2
from momentumd_protos.v1 import manifest_pb2 as _manifest_pb2
from momentumd_protos.v1 import registry_pb2 as _registry_pb2
from momentumd_protos.v1 import request_pb2 as _request_pb2
from momentumd_protos.v1 import rounds_pb2 as _rounds_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TaskCommand(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Session(_message.Message):
    __slots__ = ("cluster_def",)
    CLUSTER_DEF_FIELD_NUMBER: _ClassVar[int]
    cluster_def: _config_pb2.ClusterDef
    def __init__(self, cluster_def: _Optional[_Union[_config_pb2.ClusterDef, _Mapping]] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ("protocol_version", "want_cluster")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    WANT_CLUSTER_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    want_cluster: bool
    def __init__(self, protocol_version: _Optional[int] = ..., want_cluster: bool = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "short_name", "type", "index", "emulated", "memory_limit_bytes", "memory_used_bytes", "state", "description")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHORT_NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    EMULATED_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    short_name: str
    type: str
    index: int
    emulated: bool
    memory_limit_bytes: int
    memory_used_bytes: int
    state: str
    description: str
    def __init__(self, name: _Optional[str] = ..., short_name: _Optional[str] = ..., type: _Optional[str] = ..., index: _Optional[int] = ..., emulated: bool = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., state: _Optional[str] = ..., description: _Optional[str] = ...) -> None: ...

class TaskInfo(_message.Message):
    __slots__ = ("task", "address", "incarnation", "protocol_version", "release", "devices", "cluster", "metrics_port", "rules")
    TASK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    METRICS_PORT_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    task: str
    address: str
    incarnation: str
    protocol_version: int
    release: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    cluster: _config_pb2.ClusterDef
    metrics_port: int
    rules: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.RuleDefinition]
    def __init__(self, task: _Optional[str] = ..., address: _Optional[str] = ..., incarnation: _Optional[str] = ..., protocol_version: _Optional[int] = ..., release: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., cluster: _Optional[_Union[_config_pb2.ClusterDef, _Mapping]] = ..., metrics_port: _Optional[int] = ..., rules: _Optional[_Iterable[_Union[_manifest_pb2.RuleDefinition, _Mapping]]] = ...) -> None: ...

class PrepareRulesRequest(_message.Message):
    __slots__ = ("manifest", "shards")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    manifest: _manifest_pb2.Manifest
    shards: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., shards: _Optional[_Iterable[int]] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ("hold",)
    HOLD_FIELD_NUMBER: _ClassVar[int]
    hold: bool
    def __init__(self, hold: bool = ...) -> None: ...

class RollCall(_message.Message):
    __slots__ = ("caller", "interval_s", "unused_s", "silent_tasks")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_S_FIELD_NUMBER: _ClassVar[int]
    UNUSED_S_FIELD_NUMBER: _ClassVar[int]
    SILENT_TASKS_FIELD_NUMBER: _ClassVar[int]
    caller: str
    interval_s: float
    unused_s: float
    silent_tasks: int
    def __init__(self, caller: _Optional[str] = ..., interval_s: _Optional[float] = ..., unused_s: _Optional[float] = ..., silent_tasks: _Optional[int] = ...) -> None: ...

class RollAnswer(_message.Message):
    __slots__ = ("unused_s", "heard_of_client")
    UNUSED_S_FIELD_NUMBER: _ClassVar[int]
    HEARD_OF_CLIENT_FIELD_NUMBER: _ClassVar[int]
    unused_s: float
    heard_of_client: bool
    def __init__(self, unused_s: _Optional[float] = ..., heard_of_client: bool = ...) -> None: ...

class GetTaskStatusRequest(_message.Message):
    __slots__ = ("want_manifests", "only_tensorflows")
    WANT_MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    ONLY_TENSORFLOWS_FIELD_NUMBER: _ClassVar[int]
    want_manifests: bool
    only_tensorflows: bool
    def __init__(self, want_manifests: bool = ..., only_tensorflows: bool = ...) -> None: ...

class StoredObject(_message.Message):
    __slots__ = ("id", "name", "version", "bytes", "manifest", "round", "kind", "tasks", "keys", "updates")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    version: int
    bytes: int
    manifest: _manifest_pb2.Manifest
    round: _rounds_pb2.RoundState
    kind: str
    tasks: int
    keys: KeyTotals
    updates: _containers.RepeatedCompositeFieldContainer[_rounds_pb2.UpdateReport]
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., version: _Optional[int] = ..., bytes: _Optional[int] = ..., manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., round: _Optional[_Union[_rounds_pb2.RoundState, _Mapping]] = ..., kind: _Optional[str] = ..., tasks: _Optional[int] = ..., keys: _Optional[_Union[KeyTotals, _Mapping]] = ..., updates: _Optional[_Iterable[_Union[_rounds_pb2.UpdateReport, _Mapping]]] = ...) -> None: ...

class KeyTotals(_message.Message):
    __slots__ = ("rows", "waiting", "admitted", "evicted", "expired")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    rows: int
    waiting: int
    admitted: int
    evicted: int
    expired: int
    def __init__(self, rows: _Optional[int] = ..., waiting: _Optional[int] = ..., admitted: _Optional[int] = ..., evicted: _Optional[int] = ..., expired: _Optional[int] = ...) -> None: ...

class TaskStatus(_message.Message):
    __slots__ = ("info", "uptime_s", "objects", "requests", "open_lanes", "fallbacks")
    class RequestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class OpenLanesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class FallbacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    OPEN_LANES_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    info: TaskInfo
    uptime_s: float
    objects: _containers.RepeatedCompositeFieldContainer[StoredObject]
    requests: _containers.ScalarMap[str, int]
    open_lanes: _containers.ScalarMap[str, int]
    fallbacks: _containers.ScalarMap[str, int]
    def __init__(self, info: _Optional[_Union[TaskInfo, _Mapping]] = ..., uptime_s: _Optional[float] = ..., objects: _Optional[_Iterable[_Union[StoredObject, _Mapping]]] = ..., requests: _Optional[_Mapping[str, int]] = ..., open_lanes: _Optional[_Mapping[str, int]] = ..., fallbacks: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("session", "task", "protocol_version")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    session: Session
    task: str
    protocol_version: int
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., task: _Optional[str] = ..., protocol_version: _Optional[int] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("data", "request", "reply", "go_ahead", "route")
    DATA_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    GO_AHEAD_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    request: _request_pb2.Request
    reply: _request_pb2.Reply
    go_ahead: bool
    route: Route
    def __init__(self, data: _Optional[bytes] = ..., request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., reply: _Optional[_Union[_request_pb2.Reply, _Mapping]] = ..., go_ahead: bool = ..., route: _Optional[_Union[Route, _Mapping]] = ...) -> None: ...

class OfferLanesRequest(_message.Message):
    __slots__ = ("forwards",)
    class Forwards(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NOTHING: _ClassVar[OfferLanesRequest.Forwards]
        STREAMS: _ClassVar[OfferLanesRequest.Forwards]
        CALLS: _ClassVar[OfferLanesRequest.Forwards]
    NOTHING: OfferLanesRequest.Forwards
    STREAMS: OfferLanesRequest.Forwards
    CALLS: OfferLanesRequest.Forwards
    FORWARDS_FIELD_NUMBER: _ClassVar[int]
    forwards: OfferLanesRequest.Forwards
    def __init__(self, forwards: _Optional[_Union[OfferLanesRequest.Forwards, str]] = ...) -> None: ...

class LaneOffer(_message.Message):
    __slots__ = ("ticket", "socket_name", "tcp_port", "spin_s", "encryption", "forwards")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    SPIN_S_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    FORWARDS_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    socket_name: str
    tcp_port: int
    spin_s: float
    encryption: LaneEncryption
    forwards: bool
    def __init__(self, ticket: _Optional[bytes] = ..., socket_name: _Optional[str] = ..., tcp_port: _Optional[int] = ..., spin_s: _Optional[float] = ..., encryption: _Optional[_Union[LaneEncryption, _Mapping]] = ..., forwards: bool = ...) -> None: ...

class LaneEncryption(_message.Message):
    __slots__ = ("ticket", "client_key", "task_key")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CLIENT_KEY_FIELD_NUMBER: _ClassVar[int]
    TASK_KEY_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    client_key: bytes
    task_key: bytes
    def __init__(self, ticket: _Optional[bytes] = ..., client_key: _Optional[bytes] = ..., task_key: _Optional[bytes] = ...) -> None: ...

class Fallback(_message.Message):
    __slots__ = ("lane", "reason")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNREACHABLE: _ClassVar[Fallback.Reason]
        NOT_OFFERED: _ClassVar[Fallback.Reason]
        NO_MEMORY: _ClassVar[Fallback.Reason]
        REFUSED: _ClassVar[Fallback.Reason]
    UNREACHABLE: Fallback.Reason
    NOT_OFFERED: Fallback.Reason
    NO_MEMORY: Fallback.Reason
    REFUSED: Fallback.Reason
    LANE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    lane: str
    reason: Fallback.Reason
    def __init__(self, lane: _Optional[str] = ..., reason: _Optional[_Union[Fallback.Reason, str]] = ...) -> None: ...

class Asker(_message.Message):
    __slots__ = ("tasks", "cluster_def")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_DEF_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedScalarFieldContainer[str]
    cluster_def: _config_pb2.ClusterDef
    def __init__(self, tasks: _Optional[_Iterable[str]] = ..., cluster_def: _Optional[_Union[_config_pb2.ClusterDef, _Mapping]] = ...) -> None: ...

class SaveOrder(_message.Message):
    __slots__ = ("asker", "name", "id", "patience_s", "cancel", "wait_s", "epoch")
    ASKER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_S_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    asker: Asker
    name: str
    id: str
    patience_s: float
    cancel: bool
    wait_s: float
    epoch: str
    def __init__(self, asker: _Optional[_Union[Asker, _Mapping]] = ..., name: _Optional[str] = ..., id: _Optional[str] = ..., patience_s: _Optional[float] = ..., cancel: bool = ..., wait_s: _Optional[float] = ..., epoch: _Optional[str] = ...) -> None: ...

class SaveProgress(_message.Message):
    __slots__ = ("done", "done_bytes", "total_bytes", "advances", "waiting_for", "unfinished_steps", "epoch")
    DONE_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    ADVANCES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_STEPS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    done: bool
    done_bytes: int
    total_bytes: int
    advances: int
    waiting_for: _request_pb2.Failure
    unfinished_steps: int
    epoch: str
    def __init__(self, done: bool = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ..., advances: _Optional[int] = ..., waiting_for: _Optional[_Union[_request_pb2.Failure, _Mapping]] = ..., unfinished_steps: _Optional[int] = ..., epoch: _Optional[str] = ...) -> None: ...

class FreezeOrder(_message.Message):
    __slots__ = ("asker", "object_id", "id")
    ASKER_FIELD_NUMBER: _ClassVar[int]
    OBJECT_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    asker: Asker
    object_id: str
    id: str
    def __init__(self, asker: _Optional[_Union[Asker, _Mapping]] = ..., object_id: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Frozen(_message.Message):
    __slots__ = ("cut", "unfinished_steps")
    CUT_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_STEPS_FIELD_NUMBER: _ClassVar[int]
    cut: str
    unfinished_steps: int
    def __init__(self, cut: _Optional[str] = ..., unfinished_steps: _Optional[int] = ...) -> None: ...

class BackupRequest(_message.Message):
    __slots__ = ("session", "name")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    session: Session
    name: str
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class BackupPart(_message.Message):
    __slots__ = ("name", "holder", "file", "damage", "backup_id", "parts", "time_s", "objects", "bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    BACKUP_ID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    holder: str
    file: str
    damage: str
    backup_id: str
    parts: int
    time_s: float
    objects: int
    bytes: int
    def __init__(self, name: _Optional[str] = ..., holder: _Optional[str] = ..., file: _Optional[str] = ..., damage: _Optional[str] = ..., backup_id: _Optional[str] = ..., parts: _Optional[int] = ..., time_s: _Optional[float] = ..., objects: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class BackupParts(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[BackupPart]
    def __init__(self, parts: _Optional[_Iterable[_Union[BackupPart, _Mapping]]] = ...) -> None: ...

class FileBytes(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class ReadBackupRequest(_message.Message):
    __slots__ = ("session", "holder", "name", "file", "offset", "size")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    session: Session
    holder: str
    name: str
    file: str
    offset: int
    size: int
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., holder: _Optional[str] = ..., name: _Optional[str] = ..., file: _Optional[str] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class ClaimNameRequest(_message.Message):
    __slots__ = ("name", "manifest", "restore", "asker")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    ASKER_FIELD_NUMBER: _ClassVar[int]
    name: str
    manifest: _manifest_pb2.Manifest
    restore: str
    asker: Asker
    def __init__(self, name: _Optional[str] = ..., manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., restore: _Optional[str] = ..., asker: _Optional[_Union[Asker, _Mapping]] = ...) -> None: ...

class NameState(_message.Message):
    __slots__ = ("state", "manifest", "lease_s", "why")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ABSENT: _ClassVar[NameState.State]
        READY: _ClassVar[NameState.State]
        CLAIMED: _ClassVar[NameState.State]
        BUSY: _ClassVar[NameState.State]
        LOST: _ClassVar[NameState.State]
    ABSENT: NameState.State
    READY: NameState.State
    CLAIMED: NameState.State
    BUSY: NameState.State
    LOST: NameState.State
    STATE_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    state: NameState.State
    manifest: _manifest_pb2.Manifest
    lease_s: float
    why: str
    def __init__(self, state: _Optional[_Union[NameState.State, str]] = ..., manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., lease_s: _Optional[float] = ..., why: _Optional[str] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("name", "id", "action", "revised", "revision_id", "restore", "objects", "asker", "made")
    class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RENEW: _ClassVar[Claim.Action]
        COMMIT: _ClassVar[Claim.Action]
        ABANDON: _ClassVar[Claim.Action]
        REVISE: _ClassVar[Claim.Action]
        VACATE: _ClassVar[Claim.Action]
    RENEW: Claim.Action
    COMMIT: Claim.Action
    ABANDON: Claim.Action
    REVISE: Claim.Action
    VACATE: Claim.Action
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    REVISED_FIELD_NUMBER: _ClassVar[int]
    REVISION_ID_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    ASKER_FIELD_NUMBER: _ClassVar[int]
    MADE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    action: Claim.Action
    revised: _manifest_pb2.Manifest
    revision_id: str
    restore: str
    objects: int
    asker: Asker
    made: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.Manifest]
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., action: _Optional[_Union[Claim.Action, str]] = ..., revised: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., revision_id: _Optional[str] = ..., restore: _Optional[str] = ..., objects: _Optional[int] = ..., asker: _Optional[_Union[Asker, _Mapping]] = ..., made: _Optional[_Iterable[_Union[_manifest_pb2.Manifest, _Mapping]]] = ...) -> None: ...

class DeleteNameRequest(_message.Message):
    __slots__ = ("name", "id", "asker")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ASKER_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: str
    asker: Asker
    def __init__(self, name: _Optional[str] = ..., id: _Optional[str] = ..., asker: _Optional[_Union[Asker, _Mapping]] = ...) -> None: ...

class ListNamesRequest(_message.Message):
    __slots__ = ("asker",)
    ASKER_FIELD_NUMBER: _ClassVar[int]
    asker: Asker
    def __init__(self, asker: _Optional[_Union[Asker, _Mapping]] = ...) -> None: ...

class Manifests(_message.Message):
    __slots__ = ("manifests", "lost")
    MANIFESTS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    manifests: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.Manifest]
    lost: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, manifests: _Optional[_Iterable[_Union[_manifest_pb2.Manifest, _Mapping]]] = ..., lost: _Optional[_Iterable[str]] = ...) -> None: ...
