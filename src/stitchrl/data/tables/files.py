"""Telling what kind of table a file holds, and opening it."""

import zipfile
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import arrow
from stitchrl.data.readers.damage import reading
from stitchrl.data.readers.memory import Budget
from stitchrl.data.tables import delimited, json_lines, rllib, workbook
from stitchrl.data.tables.table import Table, of_frame
from stitchrl.data.tables.text import TextFile
from stitchrl.errors import StitchError

OLD_EXCEL = b"\xd0\xcf\x11\xe0"
WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
TEXT = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_tables(path: Path, options: Options) -> list[Table]:
    with reading(path):
        with path.open("rb") as file:
            start = file.read(4)
        members = _members(path) if start.startswith(b"PK") and zipfile.is_zipfile(path) else None
        if start == OLD_EXCEL or WORKBOOK_PARTS & set(members or ()):
            Budget(path).take(sum((members or {}).values()))
            return workbook.open_tables(path.read_bytes(), str(path), options)
        if members is not None:
            return _open_archive(path, members, options)
        if start == b"PK\x03\x04":
            raise StitchError(f"{path} is a zip archive or a workbook that is damaged or cut short.")
        options.refuse(["sheet"], f"{path}, which is no workbook")
        if arrow.recognises(path):
            frame = rllib.unpack_cells(arrow.read_frame(path), str(path))
            return [of_frame(frame, str(path), "Parquet or Arrow")]
        return [_open_text(TextFile(str(path), lambda: path.open("rb"), options.encoding), options)]


def _open_text(file: TextFile, options: Options) -> Table:
    table = (json_lines if json_lines.recognises(file) else delimited).open_table(file, options)
    table.findings += file.findings
    return table


def _members(path: Path) -> dict[str, int]:
    """The files in a zip archive with their sizes, without those that macOS adds."""
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(entry.flag_bits & 1 for entry in entries):
        raise StitchError(f"{path} has a password. Unpack it first.")
    return {e.filename: e.file_size for e in entries if not PurePosixPath(e.filename).name.startswith(".")}


def _open_member(path: Path, member: str) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member)  # which keeps the file open


def _open_archive(path: Path, members: dict[str, int], options: Options) -> list[Table]:
    names = sorted(members, key=lambda name: (len(name), name))  # "run-2" before "run-10"
    logs = [name for name in names if name.lower().endswith(TEXT + WORKBOOKS)]
    logs = logs or [name for name in names if name.lower().endswith((".txt", ".dat", ".log"))]
    if not logs:
        raise StitchError(
            f"{path} holds no CSV, JSON Lines or Excel file. Unpack it, and name the logs in it."
        )
    tables = []
    for name in logs:
        open_bytes, title = partial(_open_member, path, name), f"{path}/{name}"
        if name.lower().endswith(WORKBOOKS):
            Budget(title).take(members[name])
            with open_bytes() as file:
                tables += workbook.open_tables(file.read(), title, options)
        else:
            tables.append(_open_text(TextFile(title, open_bytes, options.encoding), options))
    if skipped := [name for name in names if name not in logs]:
        message = (
            f"These files in {path} are not read: {', '.join(skipped[:20])}. Unpack it if they are logs."
        )
        tables[0].findings.append(Finding("skipped_files", message))
    return tables
