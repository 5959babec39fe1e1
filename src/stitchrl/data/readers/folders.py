"""Which of the files under a folder are logs."""

import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from stitchrl.data import frame_store
from stitchrl.data.readers import dqn_replay, lerobot, minari, roles, unplugged
from stitchrl.data.readers.layouts import natural
from stitchrl.data.storage.saved import NAMESPACE_FILE
from stitchrl.errors import StitchError
from stitchrl.outputs import Output, is_run, marked

# Only for telling the logs in a folder from its other files. A log's format is told by its content.
LOGS = re.compile(r".*\.(csv|tsv|jsonl?|ndjson|parquet|pq|arrow|feather|npz|h5|hdf5|pkl|pickle)(\.gz)?", re.I)
MAYBE_LOGS = re.compile(r".*\.(txt|dat|xls[xmb]?|ods|zip|npy|hdf|gz|bz2|xz)", re.I)
NOTES = re.compile(
    r"(.*metadata|config|dataset_info|dataset_dict|params|state)\.json|(readme|licen[cs]e)(\.txt)?|cache-\w+\.arrow",
    re.I,
)
LITTER = re.compile(rf"\..*|~\$.*|__\w+|_SUCCESS|Thumbs\.db|desktop\.ini|{NAMESPACE_FILE}")
_STUDY = Output("a study's results", marked(b'"format_version":'))


@dataclass
class Listing:
    logs: list[Path] = field(default_factory=list)  # files, and folders that are one log each
    doubtful: list[Path] = field(default_factory=list)  # their names do not tell
    passed_over: list[Path] = field(default_factory=list)  # they may be logs
    others: list[Path] = field(default_factory=list)
    _seen: set[Path] = field(default_factory=set)

    def add(self, path: Path) -> None:
        if folder := minari.data_folder(path):
            self.logs.append(folder)
            if folder.parent == path:
                self.others += [entry for entry in _entries(path) if entry != folder]
        elif path.name == frame_store.HEADER and frame_store.recognises(path.parent):
            self.logs.append(path.parent)
        elif path.is_file() or frame_store.recognises(path):
            self.logs.append(path)
        elif not path.is_dir():
            raise StitchError(f"{path} is a pipe, a device or a broken link. Save the log to a file first.")
        elif lerobot.recognises(path):
            self.logs.append(path)
            self.others += [e for e in _entries(path) if e.name not in ("data", "meta", "videos", "images")]
        elif path.resolve() not in self._seen and not is_run(path):  # a link may lead back
            self._seen.add(path.resolve())
            self._add_entries(path)

    def _add_entries(self, folder: Path) -> None:
        entries, arrays = _entries(folder), npy_files(folder)
        self.logs += [folder] if arrays else []
        logs = {entry.name for entry in entries if entry.is_dir() or LOGS.fullmatch(entry.name)}
        stems = {Path(name).stem for name in logs}
        for entry in (entry for entry in entries if entry not in arrays):
            is_shard = any(kind.NAME.fullmatch(entry.name) for kind in (dqn_replay, unplugged))
            if NOTES.fullmatch(entry.name) or not (
                entry.name in logs or is_shard or MAYBE_LOGS.fullmatch(entry.name)
            ):
                self.others.append(entry)
            elif entry.name.startswith("_"):
                self.passed_over.append(entry)
            elif _STUDY.is_ours(entry / "results.jsonl"):
                continue
            elif entry.name in logs or is_shard:
                self.add(entry)
            else:  # a workbook beside its export, or an archive beside its contents, would count twice
                is_copy = entry.stem in stems | logs or logs & _members(entry)
                (self.passed_over if is_copy else self.doubtful).append(entry)


def npy_files(folder: Path) -> list[Path]:
    """Where they are one log, with a file for each array."""
    files = sorted(folder.glob("*.npy"))
    return files if roles.usual("actions", [file.stem for file in files]) else []


def _entries(folder: Path) -> list[Path]:
    return sorted((entry for entry in folder.iterdir() if not LITTER.fullmatch(entry.name)), key=natural)


def _members(path: Path) -> set[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {Path(name).name for name in archive.namelist()}
    except zipfile.BadZipFile, OSError:
        return set()
