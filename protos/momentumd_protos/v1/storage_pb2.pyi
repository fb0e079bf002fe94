from momentumd_protos.v1 import manifest_pb2 as _manifest_pb2
from momentumd_protos.v1 import registry_pb2 as _registry_pb2
from momentumd_protos.v1 import request_pb2 as _request_pb2
from momentumd_protos.v1 import rounds_pb2 as _rounds_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("request", "name", "run", "registry", "list", "held", "time_s", "payload_file", "previous_end")
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    REGISTRY_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FILE_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_END_FIELD_NUMBER: _ClassVar[int]
    request: _request_pb2.Request
    name: _registry_pb2.NameEntry
    run: int
    registry: _registry_pb2.RegistryChange
    list: _registry_pb2.NameList
    held: _request_pb2.HeldChange
    time_s: float
    payload_file: PayloadFile
    previous_end: int
    def __init__(self, request: _Optional[_Union[_request_pb2.Request, _Mapping]] = ..., name: _Optional[_Union[_registry_pb2.NameEntry, _Mapping]] = ..., run: _Optional[int] = ..., registry: _Optional[_Union[_registry_pb2.RegistryChange, _Mapping]] = ..., list: _Optional[_Union[_registry_pb2.NameList, _Mapping]] = ..., held: _Optional[_Union[_request_pb2.HeldChange, _Mapping]] = ..., time_s: _Optional[float] = ..., payload_file: _Optional[_Union[PayloadFile, _Mapping]] = ..., previous_end: _Optional[int] = ...) -> None: ...

class PayloadFile(_message.Message):
    __slots__ = ("name", "size_bytes", "piece_bytes", "checksums")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIECE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    size_bytes: int
    piece_bytes: int
    checksums: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., piece_bytes: _Optional[int] = ..., checksums: _Optional[_Iterable[int]] = ...) -> None: ...

class RowPatch(_message.Message):
    __slots__ = ("file", "offset", "shard", "rows", "checksum")
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    file: str
    offset: int
    shard: int
    rows: int
    checksum: int
    def __init__(self, file: _Optional[str] = ..., offset: _Optional[int] = ..., shard: _Optional[int] = ..., rows: _Optional[int] = ..., checksum: _Optional[int] = ...) -> None: ...

class SavedShard(_message.Message):
    __slots__ = ("index", "offset", "rows")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    index: int
    offset: int
    rows: int
    def __init__(self, index: _Optional[int] = ..., offset: _Optional[int] = ..., rows: _Optional[int] = ...) -> None: ...

class SavedObject(_message.Message):
    __slots__ = ("manifest", "version", "stamp", "file", "file_bytes", "shards", "checksums", "chunk_bytes", "steps", "rounds", "patches", "keyed")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    PATCHES_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    manifest: _manifest_pb2.Manifest
    version: int
    stamp: int
    file: str
    file_bytes: int
    shards: _containers.RepeatedCompositeFieldContainer[SavedShard]
    checksums: _containers.RepeatedScalarFieldContainer[int]
    chunk_bytes: int
    steps: _containers.RepeatedScalarFieldContainer[int]
    rounds: _rounds_pb2.ClosedRounds
    patches: _containers.RepeatedCompositeFieldContainer[RowPatch]
    keyed: _containers.RepeatedCompositeFieldContainer[_manifest_pb2.KeyedState]
    def __init__(self, manifest: _Optional[_Union[_manifest_pb2.Manifest, _Mapping]] = ..., version: _Optional[int] = ..., stamp: _Optional[int] = ..., file: _Optional[str] = ..., file_bytes: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[SavedShard, _Mapping]]] = ..., checksums: _Optional[_Iterable[int]] = ..., chunk_bytes: _Optional[int] = ..., steps: _Optional[_Iterable[int]] = ..., rounds: _Optional[_Union[_rounds_pb2.ClosedRounds, _Mapping]] = ..., patches: _Optional[_Iterable[_Union[RowPatch, _Mapping]]] = ..., keyed: _Optional[_Iterable[_Union[_manifest_pb2.KeyedState, _Mapping]]] = ...) -> None: ...

class SavedClient(_message.Message):
    __slots__ = ("id", "oldest_unfinished", "applied", "last_s", "unknown_before_s", "last_stamp", "last_number", "last_tasks", "last_objects", "unknown_stamp")
    class LastObjectsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    OLDEST_UNFINISHED_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    LAST_S_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_BEFORE_S_FIELD_NUMBER: _ClassVar[int]
    LAST_STAMP_FIELD_NUMBER: _ClassVar[int]
    LAST_NUMBER_FIELD_NUMBER: _ClassVar[int]
    LAST_TASKS_FIELD_NUMBER: _ClassVar[int]
    LAST_OBJECTS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_STAMP_FIELD_NUMBER: _ClassVar[int]
    id: str
    oldest_unfinished: int
    applied: _containers.RepeatedScalarFieldContainer[int]
    last_s: float
    unknown_before_s: float
    last_stamp: int
    last_number: int
    last_tasks: int
    last_objects: _containers.ScalarMap[str, int]
    unknown_stamp: int
    def __init__(self, id: _Optional[str] = ..., oldest_unfinished: _Optional[int] = ..., applied: _Optional[_Iterable[int]] = ..., last_s: _Optional[float] = ..., unknown_before_s: _Optional[float] = ..., last_stamp: _Optional[int] = ..., last_number: _Optional[int] = ..., last_tasks: _Optional[int] = ..., last_objects: _Optional[_Mapping[str, int]] = ..., unknown_stamp: _Optional[int] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("task", "time_s", "next_segment", "objects", "names", "clients", "forgotten_s", "stamp", "run_ends", "backup_id", "backup_tasks", "backup_key", "registry", "lists", "forgotten_stamp")
    class RunEndsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    TASK_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    NEXT_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CLIENTS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_S_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    RUN_ENDS_FIELD_NUMBER: _ClassVar[int]
    BACKUP_ID_FIELD_NUMBER: _ClassVar[int]
    BACKUP_TASKS_FIELD_NUMBER: _ClassVar[int]
    BACKUP_KEY_FIELD_NUMBER: _ClassVar[int]
    REGISTRY_FIELD_NUMBER: _ClassVar[int]
    LISTS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_STAMP_FIELD_NUMBER: _ClassVar[int]
    task: str
    time_s: float
    next_segment: int
    objects: _containers.RepeatedCompositeFieldContainer[SavedObject]
    names: _containers.RepeatedCompositeFieldContainer[_registry_pb2.NameEntry]
    clients: _containers.RepeatedCompositeFieldContainer[SavedClient]
    forgotten_s: float
    stamp: int
    run_ends: _containers.ScalarMap[int, int]
    backup_id: str
    backup_tasks: _containers.RepeatedScalarFieldContainer[str]
    backup_key: str
    registry: _registry_pb2.RegistryChange
    lists: _containers.RepeatedCompositeFieldContainer[_registry_pb2.NameList]
    forgotten_stamp: int
    def __init__(self, task: _Optional[str] = ..., time_s: _Optional[float] = ..., next_segment: _Optional[int] = ..., objects: _Optional[_Iterable[_Union[SavedObject, _Mapping]]] = ..., names: _Optional[_Iterable[_Union[_registry_pb2.NameEntry, _Mapping]]] = ..., clients: _Optional[_Iterable[_Union[SavedClient, _Mapping]]] = ..., forgotten_s: _Optional[float] = ..., stamp: _Optional[int] = ..., run_ends: _Optional[_Mapping[int, int]] = ..., backup_id: _Optional[str] = ..., backup_tasks: _Optional[_Iterable[str]] = ..., backup_key: _Optional[str] = ..., registry: _Optional[_Union[_registry_pb2.RegistryChange, _Mapping]] = ..., lists: _Optional[_Iterable[_Union[_registry_pb2.NameList, _Mapping]]] = ..., forgotten_stamp: _Optional[int] = ...) -> None: ...
