"""The tensors of one matrix, wherever the checkpoint has them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from octomoe.checkpoint.rules import Rule

E8M0 = (torch.uint8, torch.float8_e8m0fnu)

#: `weight_scale_inv` multiplies like the others, despite its name.
SCALE_KEYS = ("weight_scale_inv", "weight_scale", "scale", "scales", "qscale_weight")


@dataclass(frozen=True)
class Parts:
    checkpoint: str
    key: str  #: The name of the codes in a linear layer: "weight", "weight_packed" or "qweight".
    codes: Tensor
    scale: Tensor | None
    #: Reads another of the tensors by such a name, if it is there. It then counts as used.
    find: Callable[[str], Tensor | None]
    rows: int
    cols: int
    rule: Rule

    def scales(self) -> Tensor:
        if self.scale is None:
            raise ValueError(
                f"it is {described(self.codes)}, but the checkpoint has no tensor with its scales "
                f"({', '.join(SCALE_KEYS[:4])})."
            )
        return self.scale

    def extra(self, key: str, *, promised: bool) -> Tensor | None:
        """A tensor that must be there if the configuration promises it."""
        tensor = self.find(key)
        if tensor is None and promised:
            raise ValueError(f"the configuration gives it a {key}, but it has no tensor for that.")
        return tensor

    def column_groups(self) -> Tensor | None:
        """compressed-tensors' `g_idx`, which is all -1 if it was never filled in."""
        groups = self.extra("weight_g_idx", promised=self.rule.reordered)
        return None if groups is None or bool((groups.long() == -1).all()) else groups

    def expect(self, *shape: int) -> None:
        """Refuses codes of another shape."""
        if self.codes.shape != shape:
            matrix = [self.rows, self.cols]
            packed = "" if [*shape] == matrix else f" for a matrix of {matrix}"
            raise ValueError(
                f"it is {described(self.codes)}, but the configuration needs {[*shape]}{packed}."
            )


def described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def paired(codes: Tensor) -> Tensor:
    """A matrix of 4-bit codes as `Weight` has them: two to a byte, with the even column low."""
    if codes.shape[1] % 2:
        raise ValueError(f"it has {codes.shape[1]} columns, but 4-bit codes need an even number.")
    return codes[:, 0::2] | codes[:, 1::2] << 4
