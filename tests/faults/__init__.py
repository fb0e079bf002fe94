"""Drives real daemons with concurrent clients under seeded faults, and checks what they see against a model."""
