"""Generated stubs for the proto package `momentumd.v1`."""
