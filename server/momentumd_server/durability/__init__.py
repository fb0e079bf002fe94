"""Keeps a task's state on disk: the journal, snapshots, recovery and backups."""
