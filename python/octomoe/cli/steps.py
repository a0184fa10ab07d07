"""Saying on standard error what a command is doing."""

import threading
import time
from typing import Self

import typer

#: Seldom enough not to disturb a timing, which a spinner would.
REMINDER_SECONDS = 5.0


class Steps:
    """Names each step as it starts, and again while it lasts."""

    def __init__(self) -> None:
        self._step, self._began = "Starting", time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._remind, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def start(self, step: str) -> None:
        self._step = step
        typer.echo(step, err=True)

    def _remind(self) -> None:
        while not self._done.wait(REMINDER_SECONDS):
            typer.echo(f"{self._step} ({time.monotonic() - self._began:.0f} s so far)", err=True)
