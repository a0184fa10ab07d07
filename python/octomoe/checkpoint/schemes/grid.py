"""Working out from the shape of a matrix's scales which weights share each."""

import warnings

import torch
from torch import Tensor

from octomoe.checkpoint.schemes.parts import Parts, described
from octomoe.weight import Weight

#: The zero point of each format that has one, where none is given.
USUAL_ZERO = {"int4": 8, "uint8": 128}


def scaled(
    parts: Parts,
    format: str,
    data: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    groups: Tensor | None = None,
) -> Weight:
    """`data` is packed as `Weight` has it. `groups` is the `g_idx`: each column's group."""
    if zero is not None:
        if zero.numel() != scale.numel():
            raise ValueError(f"it has {zero.numel()} zero points, but {scale.numel()} scales.")
        # Zero points that say nothing would only slow the kernels.
        needless = parts.rule.symmetric and bool((zero == USUAL_ZERO[format]).all())
        zero = None if needless else zero.reshape(scale.shape)
    if groups is None:
        block = _block(parts, scale)
    elif (size := _consecutive(parts, scale, groups)) is None:
        warnings.warn(
            f"{parts.checkpoint} has scattered groups (activation order), so its experts become "
            "BF16.",
            stacklevel=1,  # Python then shows it once for a checkpoint, not for each matrix.
        )
        return _scattered(format, data, scale, zero, groups.long())
    else:
        block = (1, size) if scale.shape[1] > 1 else None
    shape = (1, *scale.shape) if block else (1, -1)
    zero = None if zero is None else zero.reshape(shape)
    return Weight(data[None], scale.reshape(shape), block=block, zero=zero, format=format)


def _block(parts: Parts, scale: Tensor) -> tuple[int, int] | None:
    """None for one scale, one for each row, or one each for gate and up."""
    rows, cols, declared = parts.rows, parts.cols, parts.rule.block
    if scale.shape in ((), (1,), (2,), (rows,), (1, 1), (rows, 1)):
        return None
    if scale.dim() == 2 and scale.numel():

        def fits(block: tuple[int, int]) -> bool:
            return scale.shape == (-(-rows // block[0]), -(-cols // block[1]))

        if declared and fits(declared):
            return declared
        # Other blocks than the declared ones are taken if they are groups or squares, and if
        # only one size is plausible: a power of two, or one that leaves no partial block.
        sizes = {1 << power for power in range(18)}
        sizes |= {
            size // n for size, n in zip((rows, cols), scale.shape, strict=True) if not size % n
        }
        found = [block for n in sorted(sizes) for block in {(1, n), (n, n)} if fits(block)]
        if len(found) == 1:
            return found[0]
    raise ValueError(
        f"its scales are {described(scale)}, which for a matrix of {[rows, cols]} "
        + (f"fits no blocks of {[*declared]}." if declared else "needs a declared block size.")
    )


def _consecutive(parts: Parts, scale: Tensor, groups: Tensor) -> int | None:
    """The size of the groups, if each is a run of columns."""
    count = scale.shape[1] if scale.dim() == 2 and len(scale) == parts.rows else 0
    if (
        groups.shape != (parts.cols,)
        or groups.dtype not in (torch.int16, torch.int32, torch.int64)
        or not 0 <= groups.min() <= groups.max() < count
    ):
        raise ValueError(f"its g_idx must give each of {parts.cols} columns one of {count} groups.")
    size = max(1, int((groups == 0).sum()))
    in_order = (groups == torch.arange(parts.cols, device="cpu") // size).all()
    return size if in_order and -(-parts.cols // size) == count else None


def _scattered(
    format: str, data: Tensor, scale: Tensor, zero: Tensor | None, groups: Tensor
) -> Weight:
    """No kernel takes groups whose columns are scattered, so the matrix becomes BF16."""
    codes = Weight(data[None], torch.ones(1, device="cpu"), format=format).dequantize()
    if zero is not None:
        codes += USUAL_ZERO[format] - zero[:, groups].float()
    return Weight((codes * scale[:, groups]).bfloat16())
