from momentumd_protos.v1 import manifest_pb2 as _manifest_pb2
from momentumd_protos.v1 import request_pb2 as _request_pb2
from momentumd_protos.v1 import tensor_pb2 as _tensor_pb2
from momentumd_protos.v1 import worker_pb2 as _worker_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClusterRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "key", "address", "own_name", "is_master")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    OWN_NAME_FIELD_NUMBER: _ClassVar[int]
    IS_MASTER_FIELD_NUMBER: _ClassVar[int]
    name: str
    key: str
    address: str
    own_name: str
    is_master: bool
    def __init__(self, name: _Optional[str] = ..., key: _Optional[str] = ..., address: _Optional[str] = ..., own_name: _Optional[str] = ..., is_master: bool = ...) -> None: ...

class Members(_message.Message):
    __slots__ = ("members", "protocol_version", "exits_when_idle")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    EXITS_WHEN_IDLE_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[Member]
    protocol_version: int
    exits_when_idle: bool
    def __init__(self, members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., protocol_version: _Optional[int] = ..., exits_when_idle: bool = ...) -> None: ...

class ListDevicesRequest(_message.Message):
    __slots__ = ("session", "device_type")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    device_type: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., device_type: _Optional[str] = ...) -> None: ...

class ListDevicesResponse(_message.Message):
    __slots__ = ("devices",)
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[_worker_pb2.Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[_worker_pb2.Device, _Mapping]]] = ...) -> None: ...

class RuleDefinitions(_message.Message):
    __slots__ = ("task", "rules")
    TASK_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    task: str
    rules: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.RuleDefinition]
    def __init__(self, task: _Optional[str] = ..., rules: _Optional[_Iterable[_Union[_manifest_pb2.RuleDefinition, _Mapping]]] = ...) -> None: ...

class TaskReport(_message.Message):
    __slots__ = ("member", "status", "failure")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    member: Member
    status: _worker_pb2.TaskStatus
    failure: _request_pb2.Failure
    def __init__(self, member: _Optional[_Union[Member, _Mapping]] = ..., status: _Optional[_Union[_worker_pb2.TaskStatus, _Mapping]] = ..., failure: _Optional[_Union[_request_pb2.Failure, _Mapping]] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("tasks",)
    TASKS_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[TaskReport]
    def __init__(self, tasks: _Optional[_Iterable[_Union[TaskReport, _Mapping]]] = ...) -> None: ...

class NameRequest(_message.Message):
    __slots__ = ("session", "name")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("session", "name", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    id: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class CreateVariableRequest(_message.Message):
    __slots__ = ("session", "name", "initial", "device")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    initial: _tensor_pb2.TensorProto
    device: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., initial: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., device: _Optional[str] = ...) -> None: ...

class VariableInfo(_message.Message):
    __slots__ = ("name", "device", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    dtype: _tensor_pb2.DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorResponse(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: _tensor_pb2.TensorProto
    def __init__(self, value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...

class AssignVariableRequest(_message.Message):
    __slots__ = ("session", "name", "value", "update")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    value: _tensor_pb2.TensorProto
    update: _request_pb2.UpdateId
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., update: _Optional[_Union[_request_pb2.UpdateId, _Mapping]] = ...) -> None: ...

class ApplyMomentumRequest(_message.Message):
    __slots__ = ("session", "var", "accum", "lr", "grad", "momentum", "use_locking", "use_nesterov", "indices", "update")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    VAR_FIELD_NUMBER: _ClassVar[int]
    ACCUM_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    GRAD_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    USE_LOCKING_FIELD_NUMBER: _ClassVar[int]
    USE_NESTEROV_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    var: str
    accum: str
    lr: float
    grad: _tensor_pb2.TensorProto
    momentum: float
    use_locking: bool
    use_nesterov: bool
    indices: _tensor_pb2.TensorProto
    update: _request_pb2.UpdateId
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., var: _Optional[str] = ..., accum: _Optional[str] = ..., lr: _Optional[float] = ..., grad: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., momentum: _Optional[float] = ..., use_locking: bool = ..., use_nesterov: bool = ..., indices: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., update: _Optional[_Union[_request_pb2.UpdateId, _Mapping]] = ...) -> None: ...

class CreateGroupRequest(_message.Message):
    __slots__ = ("session", "name", "initial", "rule", "device", "rounds")
    class InitialEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorProto
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INITIAL_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    initial: _containers.MessageMap[str, _tensor_pb2.TensorProto]
    rule: _manifest_pb2.Rule
    device: str
    rounds: _manifest_pb2.Rounds
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., initial: _Optional[_Mapping[str, _tensor_pb2.TensorProto]] = ..., rule: _Optional[_Union[_manifest_pb2.Rule, _Mapping]] = ..., device: _Optional[str] = ..., rounds: _Optional[_Union[_manifest_pb2.Rounds, _Mapping]] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("session", "name", "grads", "lr", "update", "trainer_id", "base_version", "weight")
    class GradsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorProto
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    TRAINER_ID_FIELD_NUMBER: _ClassVar[int]
    BASE_VERSION_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    grads: _containers.MessageMap[str, _tensor_pb2.TensorProto]
    lr: float
    update: _request_pb2.UpdateId
    trainer_id: str
    base_version: int
    weight: float
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., grads: _Optional[_Mapping[str, _tensor_pb2.TensorProto]] = ..., lr: _Optional[float] = ..., update: _Optional[_Union[_request_pb2.UpdateId, _Mapping]] = ..., trainer_id: _Optional[str] = ..., base_version: _Optional[int] = ..., weight: _Optional[float] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ("values", "version", "applied")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.TensorProto
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    values: _containers.MessageMap[str, _tensor_pb2.TensorProto]
    version: int
    applied: bool
    def __init__(self, values: _Optional[_Mapping[str, _tensor_pb2.TensorProto]] = ..., version: _Optional[int] = ..., applied: bool = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("session", "name", "rows", "dim", "rule", "init", "init_scale", "seed", "device")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    INIT_SCALE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    rows: int
    dim: int
    rule: _manifest_pb2.Rule
    init: str
    init_scale: float
    seed: int
    device: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., rows: _Optional[int] = ..., dim: _Optional[int] = ..., rule: _Optional[_Union[_manifest_pb2.Rule, _Mapping]] = ..., init: _Optional[str] = ..., init_scale: _Optional[float] = ..., seed: _Optional[int] = ..., device: _Optional[str] = ...) -> None: ...

class RowsRequest(_message.Message):
    __slots__ = ("session", "name", "ids", "grads", "lr", "update")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    GRADS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    ids: _tensor_pb2.TensorProto
    grads: _tensor_pb2.TensorProto
    lr: float
    update: _request_pb2.UpdateId
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., ids: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., grads: _Optional[_Union[_tensor_pb2.TensorProto, _Mapping]] = ..., lr: _Optional[float] = ..., update: _Optional[_Union[_request_pb2.UpdateId, _Mapping]] = ...) -> None: ...

class ShutdownTPUSystemRequest(_message.Message):
    __slots__ = ("session",)
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ...) -> None: ...

class ShutdownTPUSystemResponse(_message.Message):
    __slots__ = ("success", "reasons")
    class ReasonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    success: bool
    reasons: _containers.ScalarMap[str, str]
    def __init__(self, success: bool = ..., reasons: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SaveRequest(_message.Message):
    __slots__ = ("session", "name", "backup_id", "poll", "patience_s", "cancel", "epoch")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BACKUP_ID_FIELD_NUMBER: _ClassVar[int]
    POLL_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_S_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    backup_id: str
    poll: bool
    patience_s: float
    cancel: bool
    epoch: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., backup_id: _Optional[str] = ..., poll: bool = ..., patience_s: _Optional[float] = ..., cancel: bool = ..., epoch: _Optional[str] = ...) -> None: ...

class FreezeRequest(_message.Message):
    __slots__ = ("session", "object_id", "id")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    OBJECT_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    object_id: str
    id: str
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., object_id: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("session", "all")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    all: bool
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., all: bool = ...) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ("stopping", "reasons")
    class ReasonsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    stopping: _containers.RepeatedScalarFieldContainer[str]
    reasons: _containers.ScalarMap[str, str]
    def __init__(self, stopping: _Optional[_Iterable[str]] = ..., reasons: _Optional[_Mapping[str, str]] = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ("session", "name", "spec", "device", "id", "restore", "shards", "planned_bytes")
    class PlannedBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SESSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    name: str
    spec: _manifest_pb2.ObjectSpec
    device: str
    id: str
    restore: str
    shards: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.Shard]
    planned_bytes: _containers.ScalarMap[str, int]
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., name: _Optional[str] = ..., spec: _Optional[_Union[_manifest_pb2.ObjectSpec, _Mapping]] = ..., device: _Optional[str] = ..., id: _Optional[str] = ..., restore: _Optional[str] = ..., shards: _Optional[_Iterable[_Union[_manifest_pb2.Shard, _Mapping]]] = ..., planned_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class SettleRequest(_message.Message):
    __slots__ = ("session", "claim")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    session: _worker_pb2.Session
    claim: _worker_pb2.Claim
    def __init__(self, session: _Optional[_Union[_worker_pb2.Session, _Mapping]] = ..., claim: _Optional[_Union[_worker_pb2.Claim, _Mapping]] = ...) -> None: ...
