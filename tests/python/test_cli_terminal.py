"""What every command has in common: its help, its errors, and what reaches the terminal."""

import errno
import io
import os
import sys
import warnings

import pytest
import typer
from safetensors import SafetensorError

import octomoe as om
from octomoe import cli

#: A window title, a cleared screen, an 8-bit CSI, an overwritten line and reversed text.
HOSTILE = "naïve\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"
SHOWN = r"naïve\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e"


@pytest.fixture
def run_command(octomoe, monkeypatch):
    """Runs a function as one more command."""
    monkeypatch.setattr(cli.app, "registered_commands", [*cli.app.registered_commands])

    def run(function):
        cli.app.command("own")(function)
        return octomoe("own")

    return run


def test_version(octomoe):
    status, output = octomoe("--version")
    assert (status, output.out) == (0, f"octomoe {om.__version__}\n")


@pytest.mark.parametrize("command", [[], ["run"], ["quantize"]])
def test_h_is_help(octomoe, command):
    status, output = octomoe(*command, "-h")
    assert status == 0
    assert "Usage" in output.out


@pytest.mark.parametrize("kind", [ValueError, TypeError, OSError, SafetensorError, MemoryError])
def test_an_error_is_one_printable_line(run_command, kind):
    def fail():
        raise kind(HOSTILE)

    assert run_command(fail)[0] == f"octomoe: {SHOWN}"


def test_output_and_warnings_are_printable(run_command):
    def speak():
        typer.echo(HOSTILE, color=True)
        print(HOSTILE, file=sys.stderr)
        warnings.warn(HOSTILE, stacklevel=1)

    status, output = run_command(speak)
    assert (status, output.out) == (0, f"{SHOWN}\n")
    assert output.err == f"{SHOWN}\noctomoe: warning: {SHOWN}\n"


def test_a_download_bar_can_still_redraw_itself(run_command):
    def draw():
        sys.stderr.write(f"\r{HOSTILE}")
        sys.stderr.write("\x1b[A")

    assert run_command(draw)[1].err == f"\r{SHOWN}\x1b[A"


def test_output_to_a_full_disk_is_reported_once(octomoe, monkeypatch):
    class Full(io.RawIOBase):
        def writable(self):
            return True

        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stream = io.TextIOWrapper(io.BufferedWriter(Full()), "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        status, _ = octomoe("--version")
    assert status == "octomoe: [Errno 28] No space left on device"
    assert stream.closed  # So that Python does not flush it again.
