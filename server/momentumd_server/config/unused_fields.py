"""TensorFlow's fields that momentumd has no use for, so that they can be told from misspellings.

Numbers and names, by the message of ours that would hold them. A message-valued field is ignored whole.
"""

UNUSED_FIELDS: dict[str, dict[int, str]] = {
    "momentumd.v1.ConfigProto": {
        3: "placement_period",
        5: "inter_op_parallelism_threads",
        7: "allow_soft_placement",
        9: "use_per_session_threads",
        10: "graph_options",
        12: "session_inter_op_thread_pool",
        13: "rpc_options",
        15: "isolate_session_state",
        16: "experimental",
        17: "share_cluster_devices_in_session",
        18: "pluggable_device_options",
    },
    "momentumd.v1.GPUOptions": {
        2: "allocator_type",
        3: "deferred_deletion_bytes",
        4: "allow_growth",
        6: "polling_active_delay_usecs",
        7: "polling_inactive_delay_msecs",
        8: "force_gpu_compatible",
    },
    "momentumd.v1.GPUOptions.Experimental": {
        2: "use_unified_memory",
        3: "num_dev_to_dev_copy_streams",
        4: "collective_ring_order",
        5: "timestamped_allocator",
        7: "kernel_tracker_max_interval",
        8: "kernel_tracker_max_bytes",
        9: "kernel_tracker_max_pending",
        10: "internal_fragmentation_fraction",
        11: "use_cuda_malloc_async",
        12: "disallow_retry_on_allocation_failure",
        13: "gpu_host_mem_limit_in_mb",
        14: "gpu_host_mem_disallow_growth",
        16: "gpu_system_memory_size_in_mb",
        17: "populate_pjrt_gpu_client_creation_info",
        18: "node_id",
        19: "stream_merge_options",
    },
}
