"""Regenerates the protobuf stubs, or with --check fails if the committed ones are stale.

Run it through `make stubs`, which supplies the oldest protobuf compiler that we support: code from an older
compiler runs on a newer library, but not the other way round.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent.parent / "protos"


def stubs_under(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*_pb2.py*") if path.suffix != ".pyc"}


def generate(into: Path) -> None:
    sources = sorted(str(path) for path in PROTOS.rglob("*.proto"))
    outputs = [f"--python_out={into}", f"--pyi_out={into}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *outputs, *sources], check=True)


def check() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh, committed = stubs_under(Path(scratch)), stubs_under(PROTOS)
    stale = sorted(str(path) for path in fresh | committed if fresh.get(path) != committed.get(path))
    if stale:
        sys.exit(f"stale stubs: {', '.join(stale)}; run `make stubs`")


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        check()
    else:
        generate(PROTOS)
