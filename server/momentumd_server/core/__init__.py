"""Decisions with no I/O, clock, gRPC or protobuf."""
