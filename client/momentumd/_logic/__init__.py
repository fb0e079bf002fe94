"""Splitting, fanning out and retrying, for the master and both clients. All I/O goes through a `Fabric`."""
