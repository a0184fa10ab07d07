"""One safetensors file.

The safetensors library checks it. The bytes are read here, since the library maps the whole file,
which keeps each page that was touched and cannot align the tensors after a header with no padding.
"""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_DTYPES = {
    "BOOL": torch.bool,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def printable(text: object) -> str:
    """With control characters spelled out, so that a file's text cannot steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, framework="numpy") as file:
                self.names: list[str] = file.keys()
                self.metadata: dict[str, str] = file.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {printable(error)}.") from None

    @functools.cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        """Where the data starts, and each tensor's entry."""
        with self.path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))

    def shape(self, name: str) -> tuple[int, ...]:
        entry = self._header[1][name]
        shape = tuple(entry["shape"])
        # The file counts four-bit floats, and PyTorch counts their pairs.
        return (*shape[:-1], shape[-1] // 2) if entry["dtype"] == "F4" and shape else shape

    def nbytes(self, name: str) -> int:
        start, stop = self._header[1][name]["data_offsets"]
        return int(stop - start)

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        """A tensor, or only its entry `index` along the first axis."""
        start, entries = self._header
        entry, shape = entries[name], self.shape(name)[index is not None :]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"{self.path}, {printable(name)}: its dtype is {entry['dtype']}, but must be one "
                f"of {', '.join(_DTYPES)}."
            )
        tensor = torch.empty(shape, dtype=_DTYPES[entry["dtype"]], device="cpu")
        with self.path.open("rb") as file:
            file.seek(start + entry["data_offsets"][0] + (index or 0) * tensor.nbytes)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{self.path} was truncated while it was being read.")
        return tensor
