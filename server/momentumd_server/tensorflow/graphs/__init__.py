"""Graphs before they run: reading, expanding calls, placing and splitting. Nothing here does I/O."""
