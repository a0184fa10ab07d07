"""Keeping a model's own text, such as its file names, from controlling the terminal."""

import contextlib
import io
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

#: How tqdm, which shows the Hub's downloads, goes back to redraw a bar.
_REDRAW = re.compile(r"\r|(\x1b\[A)+\Z|")


def printable(text: str) -> str:
    r"""With control characters written out, as in `\x1b`. Tabs and line feeds stay."""
    return "".join(c if c.isprintable() or c in "\t\n" else ascii(c)[1:-1] for c in text)


class _TextOnly(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        #: rich draws its tables and bars on this directly, so what it is given must be printable.
        self.rich_proxied_file = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.rich_proxied_file.encoding

    def write(self, text: str) -> int:
        redraw = _REDRAW.match(text)
        kept = redraw.end() if redraw else 0
        self.rich_proxied_file.write(text[:kept] + printable(text[kept:]))
        return len(text)

    def flush(self) -> None:
        self.rich_proxied_file.flush()

    def close(self) -> None:
        """The stream is not this object's to close or flush."""

    def isatty(self) -> bool:
        return self.rich_proxied_file.isatty()

    def fileno(self) -> int:
        return self.rich_proxied_file.fileno()


def _show_warning(message: Warning | str, *_: Any) -> None:
    print(f"octomoe: warning: {printable(str(message))}", file=sys.stderr)


@contextlib.contextmanager
def text_only() -> Iterator[None]:
    """Makes all that is printed or warned of inside it printable."""
    stdout: Any = _TextOnly(sys.stdout)
    stderr: Any = _TextOnly(sys.stderr)
    with (
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        warnings.catch_warnings(),
    ):
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        yield
