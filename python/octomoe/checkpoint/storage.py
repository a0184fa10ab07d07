"""A checkpoint's matrices, in whatever scheme each is stored, and which tensors were read."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octomoe._nan_codes import refuse_nan_codes
from octomoe.checkpoint.config import Keys
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.checkpoint.matrices import read_matrix, read_stacked
from octomoe.checkpoint.scheme import read_scheme
from octomoe.weight import Weight


class Declared(NamedTuple):
    format: str  #: One of `Weight`'s.
    scales: str  #: "block", "channel" or "tensor". Groups are blocks of one row.


class Storage:
    """It reads no tensor until one is asked for, so a folder with only config.json will do."""

    def __init__(self, files: Files) -> None:
        self.files = files
        whole = Keys(f"{files.path(CONFIG)}: ", files.json(CONFIG))
        text = whole.inner("text_config") if whole.get("text_config", {}) else whole
        keys = (text if text.get("quantization_config", {}) else whole).inner("quantization_config")
        if keys.values and "expert_dtype" in text.values:
            keys.values.setdefault("expert_dtype", text.values["expert_dtype"])
        self._scheme = read_scheme(keys)
        self._read: set[str] = set()

    def has_matrix(self, module: str) -> bool:
        names = (f"{module}.{key}" for key in ("weight", "weight_packed", "qweight"))
        return self.files.first_of(*names) is not None

    def has_stacked(self, name: str) -> bool:
        return self.files.first_of(name, f"{name}_blocks") is not None

    def tensor(self, name: str) -> Tensor:
        """As it is stored. It may be a view of the file."""
        self._read.add(name)
        return self.files.tensor(name)

    def matrix(self, module: str, rows: int, cols: int) -> Weight:
        """That of a linear layer, such as `...experts.0.up_proj`, as a stack of one."""
        self._read.update(self.files.under(module))
        weight = read_matrix(self.files, self._scheme, module, rows, cols)
        refuse_nan_codes(weight, f"{self.files.name}, {module}")
        bias = self.files.first_of(f"{module}.bias")
        return dataclasses.replace(weight, bias=self.tensor(bias)[None]) if bias else weight

    def stacked(self, name: str, expert: int, rows: int, cols: int, *, transposed: bool) -> Weight:
        """One expert of a tensor that has all, such as `...experts.down_proj`, with any bias.

        `transposed` says that the family stores `[experts, cols, rows]`.
        """
        self._read.update(name + end for end in ("", "_blocks", "_scales", "_scale_inv", "_bias"))
        return read_stacked(
            self.files,
            self._scheme,
            name,
            expert,
            rows,
            cols,
            scratch=torch.empty(0, dtype=torch.uint8, device="cpu") if transposed else None,
            biased=f"{name}_bias" in self.files.shards,
        )

    def dense(self, module: str, rows: int, cols: int) -> tuple[Tensor, Tensor | None]:
        """A linear layer's `[rows, cols]` values, in FP32 if they are quantised, and its bias.

        `{module}.bias` counts as read. They may be views of the file.
        """
        weight = read_matrix(self.files, self._scheme, module, rows, cols)
        self._read.add(f"{module}.weight")
        bias = self.files.first_of(f"{module}.bias")
        values = weight.data if weight.scale is None else weight.dequantize()
        return values[0], self.tensor(bias) if bias else None

    def refuse_unread(self, prefix: str, unneeded: Callable[[str], bool] = lambda _: False) -> None:
        """Raises if a tensor under `prefix` was not read, unless `unneeded(its whole name)`."""
        names = [n for n in self.files.under(prefix) if n not in self._read and not unneeded(n)]
        if names:
            raise ValueError(f"{self.files.name} has tensors of unknown use: {', '.join(names)}.")

    def weight_only(self, module: str) -> bool:
        """Whether the checkpoint leaves this module's activations unquantised.

        `module` is a linear layer, a stacked tensor, or a parent such as `...mlp.experts`.
        """
        return self._scheme.weight_only

    def declared(self, module: str = "model.layers.3.mlp.experts") -> Declared:
        """What the configuration alone says of a module, by default of the routed experts."""
        return Declared(self._scheme.format, self._scheme.scales)
