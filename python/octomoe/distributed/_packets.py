"""All that a token needs on another rank, as one row of bytes, so that one collective moves it."""

import torch
from torch import Tensor

from octomoe._batch import SCALE_COLS, Batch
from octomoe._call import FP8
from octomoe.weight import quantize

#: That of the kernels' widest loads, since they read x where it arrives.
_ALIGNMENT = 16
#: The most rows that `quantize` takes.
_QUANTIZED_ROWS = 1 << 18


class Packets:
    """A row has x, then int32 ids, FP32 weights and, for FP8, x's FP32 scales."""

    def __init__(self, batch: Batch, *, fp8: bool) -> None:
        self._batch, hidden = batch, batch.x.shape[1]
        dtype = FP8 if fp8 else batch.x.dtype
        fields = [(dtype, hidden), (torch.int32, batch.top_k), (torch.float32, batch.top_k)]
        if dtype == FP8:
            fields.append((torch.float32, -(-hidden // SCALE_COLS)))
        self._fields, self._row_bytes = [], 0
        for kind, count in fields:
            size = count * kind.itemsize
            self._fields.append((kind, slice(self._row_bytes, self._row_bytes + size)))
            self._row_bytes += size + -size % _ALIGNMENT

    def pack(self, ids: Tensor, rows: int) -> Tensor:
        """The batch with these ids. Rows past its tokens have ids of -1."""
        batch = self._batch
        packets = batch.x.new_empty((rows, self._row_bytes), dtype=torch.uint8)
        packets[batch.tokens :].fill_(0xFF)
        x, own_ids, weights, x_scale = self.unpack(packets[: batch.tokens])
        own_ids.copy_(ids)
        weights.copy_(batch.weights)
        if x_scale is None or batch.x_scale is not None:
            x.copy_(batch.x)
            if x_scale is not None and batch.x_scale is not None:
                x_scale.copy_(batch.x_scale)
            return packets
        for first in range(0, batch.tokens, _QUANTIZED_ROWS):
            part = slice(first, first + _QUANTIZED_ROWS)
            rounded = quantize(batch.x[None, part], "fp8", (1, SCALE_COLS))
            assert rounded.scale is not None
            x[part], x_scale[part] = rounded.data[0], rounded.scale[0]
        return packets

    def unpack(self, packets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Views of x, ids, weights and x_scale."""
        x, ids, weights, *scales = (packets[:, part].view(kind) for kind, part in self._fields)
        return x, ids, weights, scales[0] if scales else None
