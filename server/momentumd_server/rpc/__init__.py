"""The doors: gRPC services and lanes. They only translate; the runtime does the work."""
