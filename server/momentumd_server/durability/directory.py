"""A task's state directory: what lies where, and who may use it."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from momentumd_common.errors import FailedPrecondition
from momentumd_common.layout import Manifest
from momentumd_common.saved_files import (
    MANIFEST_SUFFIX,
    PATCHES_SUFFIX,
    damaged,
    encode_snapshot,
    make_folder,
    publish,
    read_snapshot,
    sync_folder,
)
from momentumd_protos.v1.storage_pb2 import Record, Snapshot
from momentumd_server.durability.directory_lock import lock
from momentumd_server.durability.segments import FIRST_LINE, SegmentReader, encode_record, segment_numbers, segment_path


class StateDirectory:
    """Every method blocks."""

    def __init__(self, root: Path, task: str, is_default: bool = False) -> None:
        """A default directory that holds nothing yet is left alone until `make`."""
        self.root = root
        self.snapshots, self.journal, self.backups = root / "snapshot", root / "journal", root / "backups"
        self.manifest = self.snapshots / f"state{MANIFEST_SUFFIX}"
        self.mark = root / "synced"
        self.found = Snapshot(task=task, next_segment=1)
        self.is_new = True
        self.is_made = False
        self._means = root / "rounds"
        self._released = root / "released-tpus.json"
        self._released_before_made: Sequence[tuple[int, str]] = ()
        self._is_default = is_default
        if is_default and not os.path.exists(self.journal):
            return
        with self._taking():
            self.is_new = not self.manifest.exists()
            if self.is_new:
                self._start()
            self.found = read_snapshot(self.manifest)
            if self.found.task != task:
                message = f"{root} holds the state of {self.found.task}, not of {task}"
                raise FailedPrecondition(message, "WRONG_STATE_DIR")
        for draft in self.backups.glob(".draft-*"):
            shutil.rmtree(draft, ignore_errors=True)
        for folder in (self.snapshots, self.journal, self.backups, self._means):
            with suppress(OSError):  # It may be absent, or another user's. Those of format 1 were open to all.
                folder.chmod(0o700)

    def make(self) -> None:
        """If it raises, it may be tried again."""
        if self.is_made:
            return
        with self._taking():
            if self.manifest.exists():
                raise self._refusal(f"another daemon has made {self.root} since this one started", "STATE_DIR_BUSY")
            self._start()

    @contextmanager
    def _taking(self) -> Iterator[None]:
        """Locks the directory: for good, unless the block raises."""
        try:
            with ExitStack() as undo:
                make_folder(self.root)
                lock(self.root, undo)
                yield
                undo.pop_all()
        except BlockingIOError:
            cause = f"another daemon is using {self.root}; give each task its own"
            raise self._refusal(cause, "STATE_DIR_BUSY") from None
        except OSError as error:
            raise self.unusable(error) from None
        self.is_made = True

    def unusable(self, error: OSError) -> FailedPrecondition:
        role = "the default state directory" if self._is_default else "--state-dir"
        return self._refusal(f"cannot use {self.root} as {role}: {error.strerror}", "BAD_STATE_DIR")

    def _refusal(self, cause: str, reason: str) -> FailedPrecondition:
        advice = f". Start {self.found.task} with --state-dir to choose a place, or --durability none to keep nothing"
        return FailedPrecondition(cause + advice if self._is_default else cause, reason)

    def _start(self) -> None:
        """The manifest comes last, so a start that was cut short is simply made again."""
        if any(segment_path(self.journal, each).stat().st_size for each in segment_numbers(self.journal)) or any(
            self.snapshots.glob("*.safetensors")
        ):
            raise damaged(self.manifest, "it is missing, though the directory has been used")
        for folder in (self.snapshots, self.journal, self.backups):
            make_folder(folder)
        segment_path(self.journal, 1).touch(0o600)
        self.mark.unlink(missing_ok=True)
        if self._released_before_made:
            publish(self._released, json.dumps(self._released_before_made).encode())
        for folder in (self.journal, self.root, self.root.parent):
            sync_folder(folder)
        publish(self.manifest, encode_snapshot(self.found))

    def publish(self, snapshot: Snapshot) -> None:
        sync_folder(self.snapshots)
        publish(self.manifest, encode_snapshot(snapshot))

    def tidy(self) -> None:
        """Removes the files that the published snapshot does not use."""
        objects = read_snapshot(self.manifest).objects
        used = {saved.file for saved in objects} | {patch.file for saved in objects for patch in saved.patches}
        for path in list(self.snapshots.iterdir()):
            if path.suffix in (".safetensors", PATCHES_SUFFIX) and path.name not in used:
                path.unlink()

    def released_tpus(self) -> list[tuple[int, str]]:
        if not self.is_made:
            return []
        try:
            return [(int(limit_bytes), str(kind)) for limit_bytes, kind in json.loads(self._released.read_bytes())]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise damaged(self._released, error) from None

    def note_released_tpus(self, tpus: Sequence[tuple[int, str]]) -> None:
        if not self.is_made:
            self._released_before_made = tpus
        elif tpus:
            publish(self._released, json.dumps(tpus).encode())
        else:
            self._released.unlink(missing_ok=True)
            sync_folder(self.root)

    # The means of rounds. Each file is a journal segment of one record.

    def keep_mean(self, object_id: str, record: Record, payload: Sequence[memoryview]) -> None:
        make_folder(self._means)
        publish(self._mean(object_id), FIRST_LINE + encode_record(record.SerializeToString(), payload), *payload)

    def mean(self, object_id: str) -> tuple[Record, memoryview] | None:
        path = self._mean(object_id)
        return next(iter(SegmentReader(path, may_be_torn=False)), None) if path.exists() else None

    def drop_round_files(self, but_for: Collection[Manifest]) -> None:
        kept = {self._mean(each.id) for each in but_for}
        kept |= {self.held_path(each.id) for each in but_for if each.spec.compression}
        for path in {*self._means.glob("*.mean"), *self._means.glob("*.held")} - kept:
            path.unlink()

    def held_path(self, object_id: str) -> Path:
        return self._mean(object_id).with_suffix(".held")

    def _mean(self, object_id: str) -> Path:
        return self._means / f"{hashlib.sha256(object_id.encode()).hexdigest()[:24]}.mean"
