"""Integer codes that checkpoints pack into 32-bit words, rearranged as a `Weight` takes them.

Each function takes one matrix or a stack, on any device, and keeps the number of bytes. Four-bit
zero points come out as `[..., rows / 2, groups]`, and eight-bit ones as `[..., rows, groups]`.
"""

import torch
from torch import Tensor

#: Where in an AWQ word each of its eight consecutive codes lies.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def as_bytes(words: Tensor) -> Tensor:
    """compressed-tensors' codes, `[..., rows, words]`, which are already in order."""
    return words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def compressed_zeros(words: Tensor) -> Tensor:
    """compressed-tensors' zero points, `[..., words, groups]`: a word holds consecutive rows."""
    return as_bytes(words.mT).mT


def gptq_codes(words: Tensor) -> Tensor:
    """`[..., words, rows]`: a word holds consecutive columns."""
    return as_bytes(words.mT)


def gptq_zeros(words: Tensor, bits: int, *, v2: bool = False) -> Tensor:
    """`[..., groups, words]`. Version 1 took 1 from each code as one subtraction from its word."""
    ones = 0x11111111 if bits == 4 else 0x01010101
    return as_bytes(words if v2 else words + ones).mT


def awq_codes(words: Tensor) -> Tensor:
    """`[..., cols, words]`: a word holds eight rows, the even ones first."""
    codes = _awq_nibbles(words)
    return (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).mT.contiguous()


def awq_zeros(words: Tensor) -> Tensor:
    """`[..., groups, words]`, packed like the codes."""
    zeros = _awq_nibbles(words)
    return (zeros[..., 0::2] | zeros[..., 1::2] << 4).mT


def _awq_nibbles(words: Tensor) -> Tensor:
    pairs = as_bytes(words)
    nibbles = torch.stack((pairs & 15, pairs >> 4), dim=-1).view(*words.shape, 8)
    return torch.stack([nibbles[..., place] for place in _AWQ_PLACES], dim=-1).flatten(-2)
