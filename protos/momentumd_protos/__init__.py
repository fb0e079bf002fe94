"""The contract between clients and daemons: protocol messages, and the codecs that both ends share."""
