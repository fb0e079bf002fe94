from momentumd_protos.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Momentum(_message.Message):
    __slots__ = ("lr", "momentum", "nesterov", "keras_form", "weight_decay", "slotless")
    LR_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    KERAS_FORM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    SLOTLESS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    momentum: float
    nesterov: bool
    keras_form: bool
    weight_decay: float
    slotless: bool
    def __init__(self, lr: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: bool = ..., keras_form: bool = ..., weight_decay: _Optional[float] = ..., slotless: bool = ...) -> None: ...

class Adagrad(_message.Message):
    __slots__ = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    lr_decay: float
    weight_decay: float
    initial_accumulator_value: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., lr_decay: _Optional[float] = ..., weight_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class Adam(_message.Message):
    __slots__ = ("lr", "betas", "eps", "weight_decay", "amsgrad")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    lr: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    eps: float
    weight_decay: float
    amsgrad: bool
    def __init__(self, lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., amsgrad: bool = ...) -> None: ...

class RowWiseAdagrad(_message.Message):
    __slots__ = ("lr", "eps")
    LR_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    lr: float
    eps: float
    def __init__(self, lr: _Optional[float] = ..., eps: _Optional[float] = ...) -> None: ...

class Ftrl(_message.Message):
    __slots__ = ("lr", "learning_rate_power", "initial_accumulator_value", "l1_regularization_strength", "l2_regularization_strength", "l2_shrinkage_regularization_strength", "beta", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_POWER_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    L1_REGULARIZATION_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    L2_REGULARIZATION_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    L2_SHRINKAGE_REGULARIZATION_STRENGTH_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    learning_rate_power: float
    initial_accumulator_value: float
    l1_regularization_strength: float
    l2_regularization_strength: float
    l2_shrinkage_regularization_strength: float
    beta: float
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., learning_rate_power: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., l1_regularization_strength: _Optional[float] = ..., l2_regularization_strength: _Optional[float] = ..., l2_shrinkage_regularization_strength: _Optional[float] = ..., beta: _Optional[float] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class FedAdam(_message.Message):
    __slots__ = ("lr", "betas", "tau", "initial_accumulator_value")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    TAU_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    lr: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    tau: float
    initial_accumulator_value: float
    def __init__(self, lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., tau: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ...) -> None: ...

class RMSprop(_message.Message):
    __slots__ = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")
    LR_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    lr: float
    alpha: float
    eps: float
    weight_decay: float
    momentum: float
    centered: bool
    def __init__(self, lr: _Optional[float] = ..., alpha: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., momentum: _Optional[float] = ..., centered: bool = ...) -> None: ...

class Lion(_message.Message):
    __slots__ = ("lr", "betas", "weight_decay")
    LR_FIELD_NUMBER: _ClassVar[int]
    BETAS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    lr: float
    betas: _containers.RepeatedScalarFieldContainer[float]
    weight_decay: float
    def __init__(self, lr: _Optional[float] = ..., betas: _Optional[_Iterable[float]] = ..., weight_decay: _Optional[float] = ...) -> None: ...

class RuleDefinition(_message.Message):
    __slots__ = ("name", "digest", "slots", "counts_steps", "parameters", "defaults")
    class DefaultsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_STEPS_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    slots: int
    counts_steps: bool
    parameters: _containers.RepeatedScalarFieldContainer[str]
    defaults: _containers.ScalarMap[str, float]
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., slots: _Optional[int] = ..., counts_steps: bool = ..., parameters: _Optional[_Iterable[str]] = ..., defaults: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Custom(_message.Message):
    __slots__ = ("name", "lr", "arguments", "definition")
    class ArgumentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    name: str
    lr: float
    arguments: _containers.ScalarMap[str, float]
    definition: RuleDefinition
    def __init__(self, name: _Optional[str] = ..., lr: _Optional[float] = ..., arguments: _Optional[_Mapping[str, float]] = ..., definition: _Optional[_Union[RuleDefinition, _Mapping]] = ...) -> None: ...

class Average(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Rule(_message.Message):
    __slots__ = ("momentum", "adagrad", "adam", "adamw", "average", "row_wise_adagrad", "ftrl", "fed_adam", "yogi", "rmsprop", "lion", "custom", "clip_norm")
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_FIELD_NUMBER: _ClassVar[int]
    ROW_WISE_ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    FTRL_FIELD_NUMBER: _ClassVar[int]
    FED_ADAM_FIELD_NUMBER: _ClassVar[int]
    YOGI_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_FIELD_NUMBER: _ClassVar[int]
    LION_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_FIELD_NUMBER: _ClassVar[int]
    CLIP_NORM_FIELD_NUMBER: _ClassVar[int]
    momentum: Momentum
    adagrad: Adagrad
    adam: Adam
    adamw: Adam
    average: Average
    row_wise_adagrad: RowWiseAdagrad
    ftrl: Ftrl
    fed_adam: FedAdam
    yogi: FedAdam
    rmsprop: RMSprop
    lion: Lion
    custom: Custom
    clip_norm: float
    def __init__(self, momentum: _Optional[_Union[Momentum, _Mapping]] = ..., adagrad: _Optional[_Union[Adagrad, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., adamw: _Optional[_Union[Adam, _Mapping]] = ..., average: _Optional[_Union[Average, _Mapping]] = ..., row_wise_adagrad: _Optional[_Union[RowWiseAdagrad, _Mapping]] = ..., ftrl: _Optional[_Union[Ftrl, _Mapping]] = ..., fed_adam: _Optional[_Union[FedAdam, _Mapping]] = ..., yogi: _Optional[_Union[FedAdam, _Mapping]] = ..., rmsprop: _Optional[_Union[RMSprop, _Mapping]] = ..., lion: _Optional[_Union[Lion, _Mapping]] = ..., custom: _Optional[_Union[Custom, _Mapping]] = ..., clip_norm: _Optional[float] = ...) -> None: ...

class Rounds(_message.Message):
    __slots__ = ("size", "quorum", "grace_s", "timeout_s", "max_lateness", "clip_each")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    QUORUM_FIELD_NUMBER: _ClassVar[int]
    GRACE_S_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MAX_LATENESS_FIELD_NUMBER: _ClassVar[int]
    CLIP_EACH_FIELD_NUMBER: _ClassVar[int]
    size: int
    quorum: int
    grace_s: float
    timeout_s: float
    max_lateness: int
    clip_each: float
    def __init__(self, size: _Optional[int] = ..., quorum: _Optional[int] = ..., grace_s: _Optional[float] = ..., timeout_s: _Optional[float] = ..., max_lateness: _Optional[int] = ..., clip_each: _Optional[float] = ...) -> None: ...

class TensorSpec(_message.Message):
    __slots__ = ("name", "shape", "aliases")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...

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

class Keys(_message.Message):
    __slots__ = ("type", "max_rows", "admit_after", "expire_after_s", "storage_dtype", "init", "init_scale", "seed")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_S_FIELD_NUMBER: _ClassVar[int]
    STORAGE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    INIT_SCALE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    type: str
    max_rows: int
    admit_after: int
    expire_after_s: float
    storage_dtype: _tensor_pb2.DataType
    init: str
    init_scale: float
    seed: int
    def __init__(self, type: _Optional[str] = ..., max_rows: _Optional[int] = ..., admit_after: _Optional[int] = ..., expire_after_s: _Optional[float] = ..., storage_dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., init: _Optional[str] = ..., init_scale: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class KeyedState(_message.Message):
    __slots__ = ("shard", "rows", "admitted", "evicted", "expired", "clock_s")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_FIELD_NUMBER: _ClassVar[int]
    CLOCK_S_FIELD_NUMBER: _ClassVar[int]
    shard: int
    rows: int
    admitted: int
    evicted: int
    expired: int
    clock_s: float
    def __init__(self, shard: _Optional[int] = ..., rows: _Optional[int] = ..., admitted: _Optional[int] = ..., evicted: _Optional[int] = ..., expired: _Optional[int] = ..., clock_s: _Optional[float] = ...) -> None: ...

class ObjectSpec(_message.Message):
    __slots__ = ("kind", "buckets", "allow_nonfinite", "rounds", "max_staleness", "keys", "compression")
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
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    kind: ObjectSpec.Kind
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    allow_nonfinite: bool
    rounds: Rounds
    max_staleness: int
    keys: Keys
    compression: str
    def __init__(self, kind: _Optional[_Union[ObjectSpec.Kind, str]] = ..., buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., allow_nonfinite: bool = ..., rounds: _Optional[_Union[Rounds, _Mapping]] = ..., max_staleness: _Optional[int] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., compression: _Optional[str] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("task", "device_type", "device_index", "bucket", "start", "size", "is_counters")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    IS_COUNTERS_FIELD_NUMBER: _ClassVar[int]
    task: str
    device_type: str
    device_index: int
    bucket: int
    start: int
    size: int
    is_counters: bool
    def __init__(self, task: _Optional[str] = ..., device_type: _Optional[str] = ..., device_index: _Optional[int] = ..., bucket: _Optional[int] = ..., start: _Optional[int] = ..., size: _Optional[int] = ..., is_counters: bool = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("id", "name", "spec", "shards", "registrar", "created_ns", "restored", "revision", "slots_revision", "terms_revision")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    REGISTRAR_FIELD_NUMBER: _ClassVar[int]
    CREATED_NS_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SLOTS_REVISION_FIELD_NUMBER: _ClassVar[int]
    TERMS_REVISION_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    spec: ObjectSpec
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    registrar: str
    created_ns: int
    restored: bool
    revision: int
    slots_revision: int
    terms_revision: int
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., spec: _Optional[_Union[ObjectSpec, _Mapping]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., registrar: _Optional[str] = ..., created_ns: _Optional[int] = ..., restored: bool = ..., revision: _Optional[int] = ..., slots_revision: _Optional[int] = ..., terms_revision: _Optional[int] = ...) -> None: ...
