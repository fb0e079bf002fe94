"""The `momentumd` command."""

import os


def main() -> None:
    # These are read when their libraries load. We report gRPC's failures ourselves, and use no BLAS.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from momentumd_server.cli.app import app

    app(prog_name="momentumd")
