"""A stand-in for DeepEP's buffer on one rank, whose tokens are the only ones sent.

It lays them out as DeepEP does, and gives back this rank's share of the result.
"""

from types import SimpleNamespace

import torch

_DONE = SimpleNamespace(event=None)


def _quantised(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scale = groups.abs().amax(-1).clamp(1e-4) / 448
    codes = (groups / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    return codes, scale.mT.contiguous().mT


class Buffer:
    get_dispatch_config = get_combine_config = staticmethod(lambda _: None)
    capture = staticmethod(lambda: None)

    def __init__(self, first, count):
        self.first, self.count = first, count

    def get_dispatch_layout(self, **_):
        return None, None, None, None, _DONE

    def dispatch(self, x, topk_idx, topk_weights, **_):
        ids = topk_idx - self.first
        here = (ids >= 0) & (ids < self.count)
        rows = here.any(1)
        counts = ids[here].bincount(minlength=self.count).tolist()
        self.sent = x[0].dtype if isinstance(x, tuple) else x.dtype
        x = tuple(part[rows] for part in x) if isinstance(x, tuple) else x[rows]
        return x, ids.where(here, -1)[rows], (topk_weights * here)[rows], counts, rows, _DONE

    def combine(self, x, handle, **_):
        result = x.new_zeros(len(handle), x.shape[1])
        result[handle] = x
        return result, None, _DONE

    def low_latency_dispatch(self, x, ids, most, experts, use_fp8, **_):
        slabs = x.new_full((self.count, most * experts // self.count, x.shape[1]), torch.nan)
        chosen = [(ids == self.first + index).nonzero().unbind(1) for index in range(self.count)]
        for slab, (rows, _) in zip(slabs, chosen, strict=True):
            slab[: len(rows)] = x[rows]
        counts = torch.tensor([len(rows) for rows, _ in chosen], device=x.device).int()
        self.sent = torch.float8_e4m3fn if use_fp8 else x.dtype
        return _quantised(slabs) if use_fp8 else slabs, counts, chosen, _DONE, lambda: None

    def low_latency_combine(self, x, ids, weights, handle, out, return_recv_hook, **_):
        total = torch.zeros_like(out, dtype=torch.float32)
        for slab, (rows, slots) in zip(x, handle, strict=True):
            total[rows] += weights[rows, slots, None] * slab[: len(rows)]
        return out.copy_(total), _DONE, (lambda: None) if return_recv_hook else None


Config = EventOverlap = SimpleNamespace
