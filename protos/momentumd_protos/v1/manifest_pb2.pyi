from momentumd_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Momentum(_message.Message):
    __slots__ = ("lr", "momentum", "nesterov", "keras_form", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    KERAS_FORM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    nesterov: bool
    keras_form: bool
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: bool = ..., keras_form: bool = ..., weight_decay: _Optional[float] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("momentum",)
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    momentum: Momentum
    def __init__(self, momentum: _Optional[_Union[Momentum, _Mapping]] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("dtype", "rule", "tensors", "pattern")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    rule: Rule
    tensors: _containers.RepeatedCompositeFieldContainer[TensorSpec]
    pattern: str
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., rule: _Optional[_Union[Rule, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[TensorSpec, _Mapping]]] = ..., pattern: _Optional[str] = ...) -> None: ...

class ObjectSpec(_message.Message):
    __slots__ = ("kind", "buckets", "allow_nonfinite")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[ObjectSpec.Kind]
        VARIABLE: _ClassVar[ObjectSpec.Kind]
        GROUP: _ClassVar[ObjectSpec.Kind]
        TABLE: _ClassVar[ObjectSpec.Kind]
    KIND_UNSPECIFIED: ObjectSpec.Kind
    VARIABLE: ObjectSpec.Kind
    GROUP: ObjectSpec.Kind
    TABLE: ObjectSpec.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_NONFINITE_FIELD_NUMBER: _ClassVar[int]
    kind: ObjectSpec.Kind
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    allow_nonfinite: bool
    def __init__(self, kind: _Optional[_Union[ObjectSpec.Kind, str]] = ..., buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., allow_nonfinite: bool = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("task", "device_type", "device_index", "bucket", "start", "size")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    task: str
    device_type: str
    device_index: int
    bucket: int
    start: int
    size: int
    def __init__(self, task: _Optional[str] = ..., device_type: _Optional[str] = ..., device_index: _Optional[int] = ..., bucket: _Optional[int] = ..., start: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("id", "name", "spec", "shards", "registrar", "created_ns", "restored")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    REGISTRAR_FIELD_NUMBER: _ClassVar[int]
    CREATED_NS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    spec: ObjectSpec
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    registrar: str
    created_ns: int
    restored: bool
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., spec: _Optional[_Union[ObjectSpec, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., registrar: _Optional[str] = ..., created_ns: _Optional[int] = ..., restored: bool = ...) -> None: ...
