"""How a model's experts are quantised: the options that `patch`, `from_pretrained` and
`octomoe quantize` share, so that all three give the same weights.
"""

import dataclasses
from collections.abc import Sequence

import torch

from octomoe import _arguments as arguments
from octomoe.checkpoint.cutting import cut_rows
from octomoe.weight import FIXED_SCALES, FLOAT_DTYPES, FORMATS, Weight, quantize, usual_block

_WITH_ZERO_POINTS = ("int4", "uint8")


@dataclasses.dataclass(frozen=True)
class Recipe:
    format: str
    block: tuple[int, int] | None  #: None is a scale for each row.
    zero_points: bool = False

    @classmethod
    def of(
        cls, call: str, format: str | None, group_size: int | None, zero_points: bool
    ) -> "Recipe | None":
        """From a user's options. Without a format there is none."""
        arguments.flag(call, "zero_points", zero_points)
        if format is None:
            if group_size is not None or zero_points:
                raise ValueError(f"{call}: group_size or zero_points was given, but needs format.")
            return None
        arguments.choice(call, "format", format, FORMATS)
        if zero_points and format not in _WITH_ZERO_POINTS:
            raise ValueError(f"{call}: zero_points was given, but {format} has none.")
        usual = usual_block(format)
        if group_size is None:
            return cls(format, usual, zero_points)
        size = arguments.integer(call, "group_size", group_size)
        if format in FLOAT_DTYPES:
            raise ValueError(f"{call}: group_size was given, but {format} has no scale.")
        if format in FIXED_SCALES and size != usual[1]:
            raise ValueError(f"{call}: group_size is {size}, but {format} has {usual[1]}.")
        if size < 2 or size % 2:
            raise ValueError(f"{call}: group_size is {size}, but must be even and positive.")
        return cls(format, (1, size), zero_points)

    def apply(self, weight: Weight) -> Weight:
        """Integers in groups get scales of the values' own type, which is how engines hold them."""
        is_integer_row = self.format in _WITH_ZERO_POINTS and (self.block or (1,))[0] == 1
        result = quantize(
            weight.data,
            self.format,
            self.block,
            scale_dtype=weight.data.dtype if is_integer_row else None,
            zero_points=self.zero_points,
        )
        return dataclasses.replace(result, bias=weight.bias)

    def apply_to_experts(self, weights: Sequence[Weight]) -> tuple[Weight, ...]:
        """To those of their matrices that are not quantised yet, of which down is the last.

        Gate and up share a global scale, as engines assume.
        """
        is_plain = all(weight.scale is None for weight in weights)
        if self.format != "nvfp4" or len(weights) != 3 or not is_plain:
            return tuple(w if w.scale is not None else self.apply(w) for w in weights)
        gate, up, down = weights
        both, rows = self.apply(Weight(torch.cat((gate.data, up.data), 1))), gate.shape[1]
        return (
            dataclasses.replace(cut_rows(both, slice(0, rows)), bias=gate.bias),
            dataclasses.replace(cut_rows(both, slice(rows, 2 * rows)), bias=up.bias),
            self.apply(down),
        )


def check_format(call: str, format: str | None, present: set[str]) -> None:
    """Refuses a `format` that none of a model's experts, whose own are `present`, would have."""
    if format is not None and not present & {format, *FLOAT_DTYPES}:
        raise ValueError(
            f"{call}: format is {format!r}, but the experts are already {min(present)}, and are "
            "never rounded twice. Leave it out, or start from the unquantised model."
        )
