"""The contract between clients and daemons: protocol messages, and the codecs that both ends share."""

__version__ = "0.1.0"
