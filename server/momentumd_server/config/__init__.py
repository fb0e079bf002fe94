"""What a daemon is told at start: its task, its cluster and its devices."""

from momentumd_server.config.device_options import DeviceOptions, VirtualDevices
from momentumd_server.config.flag_values import parse_emulate, parse_size
from momentumd_server.config.gpu_plan import LogicalGpu, plan_gpus, visible_gpus
from momentumd_server.config.task_config import TaskConfig, load_task_config

__all__ = [
    "DeviceOptions",
    "LogicalGpu",
    "TaskConfig",
    "VirtualDevices",
    "load_task_config",
    "parse_emulate",
    "parse_size",
    "plan_gpus",
    "visible_gpus",
]
