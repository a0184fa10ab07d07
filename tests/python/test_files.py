"""Writing a result file: through whatever its name stands for, and never half."""

import errno
import json
import os
import stat
from pathlib import Path

import pytest

from octomoe import _tuning
from octomoe._files import write_whole
from octomoe._tuning import Entry

STORED = Path(__file__).parent / "stored"


def test_a_fifo_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    reader = os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    write_whole(tmp_path / "fifo", b"new")
    assert os.read(reader, 9) == b"new"
    assert (tmp_path / "fifo").is_fifo()
    os.close(reader)


def test_a_terminal_is_written_through():
    controller, terminal = os.openpty()
    write_whole(Path(os.ttyname(terminal)), b"new")
    assert os.read(controller, 9) == b"new"
    os.close(terminal)
    os.close(controller)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(tmp_path, exists):
    (tmp_path / "results").mkdir()
    target, link = tmp_path / "results/1.json", tmp_path / "latest"
    if exists:
        target.write_text("old")
    link.symlink_to("results/1.json")
    write_whole(link, b"new")
    assert link.is_symlink()
    assert target.read_text() == "new"


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        write_whole(tmp_path / "loop", b"new")


def test_an_open_log_is_added_to(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before ")
        write_whole(Path(f"/dev/fd/{log.fileno()}"), b"new")
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before new after"


@pytest.mark.parametrize("mode", [0o600, 0o664, None])
def test_permissions_are_kept_or_follow_the_umask(tmp_path, mode):
    path = tmp_path / ("n" * 255)
    if mode is not None:
        path.write_text("old")
        path.chmod(mode)
    before = os.umask(0o027)
    try:
        write_whole(path, b"new")
    finally:
        os.umask(before)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode or 0o640)


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "kept").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left on device: '.*/kept'"):
        write_whole(tmp_path / "kept", b"new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_stored_tuning_file_opens():
    entries = _tuning.load(STORED / "octomoe-tuning-1.json")
    assert entries == (Entry(1, 2), Entry(64, 2, False, True, False, True))


def test_bench_still_writes_all_that_a_stored_results_file_has(octomoe):
    def fields(value, path=""):
        if not isinstance(value, dict | list):
            return {(path, type(value))}
        parts = value.items() if isinstance(value, dict) else (("", part) for part in value)
        return {field for key, part in parts for field in fields(part, f"{path}/{key}")}

    stored = json.loads((STORED / "octomoe-bench-1.json").read_text())
    layer = ["--experts", "8", "--top-k", "2", "--hidden", "256", "--intermediate", "256"]
    _, output = octomoe("bench", *layer, "--tokens", "2", "--device", "cpu", "--json")
    written = json.loads(output.out)
    assert (written["format"], written["version"]) == (stored["format"], stored["version"])
    lacking = {path.rpartition("/")[2] for path, _ in fields(stored) - fields(written)}
    assert lacking == {"gemms_only"}  # Which the format has always taken as false if absent.
