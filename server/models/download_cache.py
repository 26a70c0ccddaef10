"""The files that ferrule downloaded to the Hugging Face cache, which other tools also use.

Each file that ferrule downloads is recorded by an empty file of the same name:

    <hub cache>/models--<owner>--<repo>/.ferrule/<commit>/<name>

The record is stored in the repository's cache directory, and is deleted with it.
"""

import glob
import logging
import sys
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from huggingface_hub import constants, scan_cache_dir, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from ferrule.server.errors import SetupError
from ferrule.server.models.file_lock import acquire_file_lock

logger = logging.getLogger(__name__)

_RECORDS = ".ferrule"


@dataclass(frozen=True)
class DownloadCache:
    repo: str

    @classmethod
    def list_caches(cls) -> list[Self]:
        records = Path(constants.HF_HUB_CACHE).glob(f"models--*/{_RECORDS}")
        return [cls("/".join(path.parent.name.split("--")[1:])) for path in sorted(records)]

    @property
    def directory(self) -> Path:
        name = repo_folder_name(repo_id=self.repo, repo_type="model")
        return Path(constants.HF_HUB_CACHE, name)

    def list_snapshots(self) -> list[Path]:
        """Return all snapshots, newest first. Older snapshots can have other quantization types."""
        return sorted(self.directory.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime_ns)

    def fetch_files(self, commit: str, names: Sequence[str]) -> Path:
        """Download those of `names` that are missing, and return the snapshot directory."""
        snapshot = self.directory / "snapshots" / commit
        if all((snapshot / name).is_file() for name in names):
            return snapshot
        with self.acquire_lock(wait=True):
            self.remove_partial_files()
            if missing := [name for name in names if not (snapshot / name).is_file()]:
                self._download_files(snapshot, missing)
        return snapshot

    def list_recorded_files(self, snapshot: Path) -> list[str]:
        records = self.directory / _RECORDS / snapshot.name
        names = (path.relative_to(records).as_posix() for path in records.rglob("*"))
        return sorted(name for name in names if (snapshot / name).is_file())

    def delete_files(self, snapshot: Path, names: Collection[str]) -> int:
        """Delete `names` and return the bytes freed. Blobs shared with another snapshot remain."""
        cache = scan_cache_dir(constants.HF_HUB_CACHE)
        revisions = [revision for repo in cache.repos for revision in repo.revisions]
        cached = {file.file_path: file for revision in revisions for file in revision.files}
        paths = [snapshot.resolve() / name for name in names]
        if not all(path in cached for path in paths):
            raise SetupError(f"{self.directory} is damaged. Delete that directory manually.")
        deletion = cache.delete_files(*(cached[path] for path in paths))
        deletion.execute()
        for name in names:
            (self.directory / _RECORDS / snapshot.name / name).unlink()
        return deletion.expected_freed_size

    def acquire_lock(self, *, wait: bool) -> AbstractContextManager[None]:
        return acquire_file_lock(
            self._get_lock_path("ferrule"), f"downloading {self.repo}", wait=wait
        )

    def remove_partial_files(self) -> None:
        """Delete the partial files of killed downloads, which the hub client never removes."""
        for partial in self.directory.glob("blobs/*.*.incomplete"):
            # The client holds a blob's lock for as long as it writes the blob.
            lock = FileLock(self._get_lock_path(partial.name.partition(".")[0]), blocking=False)
            with suppress(Timeout), lock:
                partial.unlink(missing_ok=True)

    def _download_files(self, snapshot: Path, names: Sequence[str]) -> None:
        logger.info("Fetching from %s: %s", self.repo, ", ".join(names))
        if not sys.stderr.isatty():
            disable_progress_bars()  # huggingface_hub would write one progress bar to a log file.
        try:
            patterns = [glob.escape(name) for name in names]
            snapshot_download(self.repo, revision=snapshot.name, allow_patterns=patterns)
        finally:
            for name in names:
                if (snapshot / name).is_file():
                    record = self.directory / _RECORDS / snapshot.name / name
                    record.parent.mkdir(parents=True, exist_ok=True)
                    record.touch()

    def _get_lock_path(self, name: str) -> Path:
        return self.directory.parent / ".locks" / self.directory.name / f"{name}.lock"
