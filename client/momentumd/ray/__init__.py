"""Runs momentumd's daemons on the nodes of a Ray cluster."""

from momentumd.ray._access import Access
from momentumd.ray._supervisor import DaemonStatus
from momentumd.ray.cluster import RayCluster

__all__ = ["Access", "DaemonStatus", "RayCluster"]
