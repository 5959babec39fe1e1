"""Nothing that we did not write is replaced, and a kill, a full disk or a changed byte loses nothing."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rich.table import Table

from stitchrl import StitchError, console, files
from stitchrl.files import atomic
from stitchrl.outputs import Output, marked
from stitchrl.storage import read_tensors, write_tensors

NOTE = Output("a note", marked(b"by stitchrl"), (".txt",))
TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor(7), "c": torch.ones(0), "d": torch.ones(1)}


def test_only_our_own_file_of_that_kind_is_replaced_or_removed(tmp_path):
    ours, theirs = tmp_path / "new/ours.txt", tmp_path / "theirs.txt"
    theirs.write_text("mine")
    with pytest.raises(StitchError, match=r"theirs\.txt exists and is not a note"):
        NOTE.write(theirs, b"by stitchrl")
    with pytest.raises(StitchError, match="not a folder"):
        NOTE.check(theirs / "inside.txt")
    NOTE.write(ours, bytes(200_000) + b"by stitchrl")
    ours.chmod(0o600)
    NOTE.write(ours, b"again by stitchrl")
    assert (ours.read_bytes(), ours.stat().st_mode & 0o777) == (b"again by stitchrl", 0o600)
    NOTE.remove(ours)
    NOTE.remove(theirs)
    assert (ours.exists(), theirs.read_text()) == (False, "mine")


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(StitchError, match="not a note"), NOTE.writing(path := tmp_path / "a.txt") as partial:
        partial.write_text("by stitchrl")
        path.write_text("mine")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_next_write_clears_up_after_a_kill_but_not_after_the_living(tmp_path):
    killed = "import os, pathlib; from stitchrl.files import atomic\n"
    killed += "with atomic(pathlib.Path('a')) as partial: partial.write_text('half'); os._exit(1)"
    subprocess.run([sys.executable, "-c", killed], cwd=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / ".mine.partial").write_text("mine")
    with atomic(tmp_path / "folder") as first:
        first.mkdir()
        (first / "inner").write_text("whole")
        NOTE.write(tmp_path / "b.txt", b"by stitchrl")
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".mine.partial", "b.txt", "folder", "inner"]


def test_a_full_disk_is_named_and_the_old_file_stays(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "full")

    NOTE.write(tmp_path / "a.txt", b"first by stitchrl")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StitchError, match=r"a\.txt cannot be written.*Free some space"):
        NOTE.write(tmp_path / "a.txt", b"second by stitchrl")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first by stitchrl"]


def test_a_file_that_is_open_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 2

    def as_on_windows(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    NOTE.write(tmp_path / "a.txt", b"by stitchrl")
    assert (tmp_path / "a.txt").read_bytes() == b"by stitchrl"


def test_tensors_replace_only_their_own_kind(tmp_path):
    (log := tmp_path / "log.csv").write_text("a,b\n1,2\n")
    write_tensors(checkpoint := tmp_path / "x", "checkpoint", {}, TENSORS)
    for path in (log, checkpoint):
        with pytest.raises(StitchError, match="is not a policy"):
            write_tensors(path, "policy", {}, TENSORS)
    checkpoint.write_bytes(checkpoint.read_bytes()[:60])
    write_tensors(checkpoint, "checkpoint", {"step": 2}, TENSORS)
    assert (read_tensors(checkpoint, "checkpoint")[0], log.read_text()) == ({"step": 2}, "a,b\n1,2\n")


def test_any_changed_bit_is_refused(tmp_path):
    write_tensors(path := tmp_path / "x", "policy", {"discount": 0.99, "names": ["valve"]}, TENSORS)
    whole, draw = path.read_bytes(), random.Random(0)
    for place in range(len(whole)):
        changed = bytearray(whole)
        changed[place] ^= 1 << draw.randrange(8)
        path.write_bytes(changed)
        with pytest.raises(StitchError):
            read_tensors(path, "policy")


def test_no_text_sends_escape_codes_to_the_terminal(capsys):
    label = "a\x1b]0;title\x07\x9b2J\u202eb"
    (table := Table(label)).add_row(label)
    console.show(table)
    console.show(label)
    console.stderr.print(label)
    for text in (*capsys.readouterr(), str(StitchError(label))):
        assert r"a\x1b]0;title" in text
        assert not set(text) & set("\x1b\x07\x9b\u202e")
