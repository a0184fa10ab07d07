"""Integer codes that checkpoints pack into words, rearranged as a `Weight` takes them.

Each function takes one matrix or a stack, on any device. Four-bit zero points stay packed, as
`[..., rows / 2, groups]`, and eight-bit ones come out as `[..., rows, groups]`.
"""

import torch
from torch import Tensor

#: Where in an AWQ word each of its eight consecutive codes lies.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def as_bytes(words: Tensor) -> Tensor:
    """The lowest first. That is all that compressed-tensors' codes, `[..., rows, words]`, need."""
    return words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each 4-bit or 8-bit field, the lowest first."""
    pairs = as_bytes(words)
    return pairs if bits == 8 else torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def compressed_zeros(words: Tensor) -> Tensor:
    """compressed-tensors' zero points, `[..., words, groups]`: a word holds consecutive rows."""
    return as_bytes(words.mT).mT


def gptq_codes(words: Tensor) -> Tensor:
    """`[..., words, rows]`: a word holds consecutive columns."""
    return as_bytes(words.mT)


def gptq_zeros(words: Tensor, bits: int, *, v2: bool = False) -> Tensor:
    """`[..., groups, words]`: a word holds consecutive rows."""
    # Version 1 takes 1 from all fields of a word in one subtraction, so that a field of 0 borrows
    # from its neighbour. Only the same addition undoes that.
    ones = sum(1 << shift for shift in range(0, 8 * words.itemsize, bits))
    return as_bytes(words if v2 else words + ones).mT


def awq_codes(words: Tensor) -> Tensor:
    """`[..., cols, words]`: a word holds eight rows, the even ones first."""
    codes = awq_unpacked(words)
    return (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).mT.contiguous()


def awq_zeros(words: Tensor) -> Tensor:
    """`[..., groups, words]`, packed like the codes."""
    zeros = awq_unpacked(words)
    return (zeros[..., 0::2] | zeros[..., 1::2] << 4).mT


def awq_unpacked(words: Tensor) -> Tensor:
    """A byte for each field, in the order of the rows."""
    nibbles = unpacked(words, 4).view(*words.shape, 8)
    return torch.stack([nibbles[..., place] for place in _AWQ_PLACES], dim=-1).flatten(-2)
