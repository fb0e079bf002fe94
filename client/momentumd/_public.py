"""The names that `momentumd` offers, and loads when one of them is first used."""

from momentumd._adapter_core import LoadedWeightsWarning
from momentumd._devices import Device
from momentumd._objects.bags import Bags
from momentumd._objects.buffers import Buffers
from momentumd._objects.group import Values
from momentumd._objects.parts import Share, Slice
from momentumd._objects.rounds import LateGradientWarning, Round, TrainerRecord
from momentumd._transport.links import Route
from momentumd.client import Client, Follower, Group, Prefetch, Table, Variable, connect
from momentumd.local import LocalCluster
from momentumd_common import __version__
from momentumd_common.credentials import TLS
from momentumd_common.errors import (
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from momentumd_common.key_counts import KeyCounts
from momentumd_common.rounds import Rounds
from momentumd_common.rules import (
    Adagrad,
    Adam,
    AdamW,
    Average,
    Custom,
    FedAdam,
    Ftrl,
    Lion,
    Momentum,
    RMSprop,
    RowWiseAdagrad,
    Rule,
    Yogi,
)

__all__ = [
    "TLS",
    "Adagrad",
    "Adam",
    "AdamW",
    "Average",
    "Bags",
    "Buffers",
    "Client",
    "Custom",
    "DataLoss",
    "DeadlineExceeded",
    "Device",
    "Error",
    "FailedPrecondition",
    "FedAdam",
    "Follower",
    "Ftrl",
    "Group",
    "InvalidArgument",
    "KeyCounts",
    "LateGradientWarning",
    "Lion",
    "LoadedWeightsWarning",
    "LocalCluster",
    "Momentum",
    "NotFound",
    "PermissionDenied",
    "Prefetch",
    "RMSprop",
    "ResourceExhausted",
    "Round",
    "Rounds",
    "Route",
    "RowWiseAdagrad",
    "Rule",
    "Share",
    "Slice",
    "Table",
    "TrainerRecord",
    "Unauthenticated",
    "Unavailable",
    "Values",
    "Variable",
    "Yogi",
    "__version__",
    "connect",
]
