"""GPTQ with 4 or 8 bits, as GPTQModel, AutoGPTQ and AutoRound write it.

`qweight` is `[cols / fields, rows]`, where a word's fields are consecutive columns. `scales` is
`[groups, rows]` and `qzeros` is `[groups, rows / fields]`.
"""

import torch

from octomoe._packing import gptq_codes, gptq_zeros, unpacked
from octomoe.checkpoint.schemes.grid import scaled
from octomoe.checkpoint.schemes.parts import Parts, described
from octomoe.weight import Weight

_WORDS = (torch.int8, torch.int16, torch.int32, torch.int64)


def read(parts: Parts) -> Weight | None:
    if parts.key != "qweight" or parts.codes.dtype not in _WORDS:
        return None
    if parts.rule.packing not in ("gptq", "gptq_v2"):
        raise ValueError(
            "it is packed like GPTQ or AWQ, but the checkpoint has no quantization_config that "
            "says which, or how its zero points are stored."
        )
    rows, cols, word_bits = parts.rows, parts.cols, 8 * parts.codes.itemsize
    bits = 8 if parts.codes.shape[:1] == (-(-cols * 8 // word_bits),) else 4
    parts.expect(-(-cols * bits // word_bits), rows)
    scale = parts.scales()
    zero = parts.extra("qzeros", promised=not parts.rule.symmetric)
    if scale.dim() != 2 or not len(scale) or scale.shape[1] != rows:
        raise ValueError(f"its scales are {described(scale)}, but must be [groups, {rows}].")
    if zero is not None:
        shape = (len(scale), -(-rows * bits // word_bits))
        if (zero.dtype, zero.shape) != (parts.codes.dtype, shape):
            raise ValueError(f"its qzeros are {described(zero)}, but must be {[*shape]} words.")
        zero = gptq_zeros(zero, bits, v2=parts.rule.packing == "gptq_v2")
        zero = unpacked(zero.T, bits).T[:rows]
    data = gptq_codes(parts.codes)[:, : cols * bits // 8]
    groups = parts.extra("g_idx", promised=parts.rule.reordered)
    return scaled(parts, "int4" if bits == 4 else "uint8", data, scale.T, zero, groups)
