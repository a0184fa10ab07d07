"""One call's arguments, for a Composite to hand on in parts."""

import functools
import math

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe import _native
from octomoe._call import Inputs, Options, top_k_of
from octomoe.experts import Experts

#: The columns of FP8 `x` that share a scale.
SCALE_COLS = 128


class Batch:
    """Checked as for `experts` on the device of `anchor`, and with one row for each token."""

    def __init__(
        self,
        call: str,
        experts: Experts,
        anchor: Tensor,
        inputs: Inputs,
        options: Options,
        out: Tensor | None,
    ) -> None:
        x, ids, weights = inputs
        spec = options.spec(call, arguments.tensor(call, "x", x))
        self.options, self.top_k = options, top_k_of(call, ids)
        self.result = options.result(call, x, self.top_k, out)
        #: Checks the call again, with a workspace and the bytes that it must have.
        self.check_workspace = functools.partial(
            _native.check_call, call, experts._kept, anchor, (*inputs, self.result), spec
        )
        self.check_workspace(None, 0)
        if self.result.is_inference() and not torch.is_inference_mode_enabled():
            # PyTorch would refuse it only at the end, when the other ranks have gone on.
            raise ValueError(
                f"{call}: out was made in inference mode, so it can be written only there."
            )

        self.tokens, hidden = math.prod(x.shape[:-1]), x.shape[-1]
        self.x = x.detach().reshape(self.tokens, hidden)
        self.ids = ids.reshape(self.tokens, self.top_k)
        self.weights = weights.detach().reshape(self.tokens, self.top_k)
        self.x_scale = self._block_scales(spec[0]) if isinstance(spec[0], Tensor) else None
        #: That of each token's result.
        self.row_shape = (hidden,) if options.combine else (self.top_k, hidden)
        self.dead = None
        if (live := options.live_tokens) is not None:
            self.dead = torch.arange(self.tokens, device=x.device)[:, None] >= live.view(())
            self.ids = self.ids.masked_fill(self.dead, -1)

    def finish(self, sums: Tensor) -> Tensor:
        """Fills the result from `[tokens, ...]` sums, with one rounding. Call it in no_grad."""
        result, add = self.result, self.options.add
        if add is not None:
            torch.add(sums.float().view_as(result), add.reshape_as(result), out=result)
        else:
            result.copy_(sums.view_as(result))
        if self.dead is not None:
            axes = len(self.row_shape)
            result.masked_fill_(self.dead.view(*result.shape[:-axes], *[1] * axes), 0)
        return result

    def _block_scales(self, given: Tensor) -> Tensor:
        """FP32 `[tokens, blocks]`, from any form of `x_scale`."""
        scales = given.view(torch.float8_e8m0fnu) if given.dtype == torch.uint8 else given
        scales = scales.detach().float()
        grid = (self.tokens, -(-self.x.shape[1] // SCALE_COLS))
        if scales.shape[-1:] == grid[1:] and scales.numel() == math.prod(grid):
            return scales.reshape(grid)
        return scales.reshape(-1, 1).expand(grid)
