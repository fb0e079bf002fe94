"""The `momentumd` command."""
