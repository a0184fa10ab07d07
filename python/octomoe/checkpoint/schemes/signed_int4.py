"""INT4 in two's complement, two to a byte, as NVIDIA's tools write it.

`w4afp8` pairs neighbouring columns in `int8`, and ModelOpt neighbouring rows in `uint8`.
"""

import torch

from octomoe._packing import as_bytes, unpacked
from octomoe.checkpoint.schemes.grid import scaled
from octomoe.checkpoint.schemes.parts import Parts, paired
from octomoe.weight import Weight


def read(parts: Parts) -> Weight | None:
    kind = parts.rule.packing, parts.codes.dtype
    if kind == ("w4afp8", torch.int8):
        parts.expect(parts.rows, -(-parts.cols // 2))
        data = as_bytes(parts.codes)
    elif kind == ("modelopt", torch.uint8):
        parts.expect(-(-parts.rows // 2), parts.cols)
        data = paired(unpacked(parts.codes.T, 4).T).contiguous()
    else:
        return None
    # Flipping a code's top bit adds the 8 that is the format's zero point.
    return scaled(parts, "int4", data ^ 0x88, parts.scales())
