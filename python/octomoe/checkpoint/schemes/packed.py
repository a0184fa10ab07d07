"""compressed-tensors' `pack-quantized`: INT4 or INT8 in the fields of int32 words.

The bytes are those of `"int4"` and `"uint8"`, but for padding. Zero points are packed along rows.
"""

import torch

from octomoe._packing import as_bytes, unpacked
from octomoe.checkpoint.schemes.grid import scaled
from octomoe.checkpoint.schemes.parts import Parts, described
from octomoe.weight import Weight


def read(parts: Parts) -> Weight | None:
    if parts.key != "weight_packed" or parts.codes.dtype != torch.int32:
        return None
    rows, cols = parts.rows, parts.cols
    bits = 8 if parts.codes.shape[1:] == (-(-cols // 4),) else 4
    parts.expect(rows, -(-cols * bits // 32))
    shape = parts.find("weight_shape")
    if shape is not None and shape.flatten().tolist()[-2:] != [rows, cols]:
        raise ValueError(f"its weight_shape is not the configuration's {[rows, cols]}.")
    zero = parts.extra("weight_zero_point", promised=parts.rule.symmetric is False)
    if zero is not None and zero.dtype == torch.int32 and zero.dim() == 2 and zero.numel():
        zero = unpacked(zero.T, bits).T[:rows]
    elif zero is not None and zero.dtype == torch.int8:
        zero = (zero.short() + 2 ** (bits - 1)).byte()
    elif zero is not None:
        raise ValueError(f"its zero points are {described(zero)}, but must be int32 or int8.")
    data = as_bytes(parts.codes)[:, : cols * bits // 8]
    format = "int4" if bits == 4 else "uint8"
    return scaled(parts, format, data, parts.scales(), zero, parts.column_groups())
