"""What is called like `Experts`, but adds up the results of several."""

import abc
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe._call import Options, top_k_of

FP8 = torch.float8_e4m3fn
#: The columns of FP8 `x` that share a scale.
SCALE_COLS = 128
#: x, ids and weights.
Inputs = tuple[Tensor, Tensor, Tensor]

_MAX_TOP_K = 64
_VALUES = (torch.bfloat16, torch.float16, torch.float32)
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)


class Composite(abc.ABC):
    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        x_scale: Tensor | float | None = None,
        scale: float = 1.0,
        weight_on: str = "output",
        combine: bool = True,
        add: Tensor | None = None,
        live_tokens: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """As `Experts.__call__`. It waits on the host, so `torch.compile` breaks its graph here."""
        options = Options(x_scale, scale, weight_on, combine, add, live_tokens)
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run((x, ids, weights), options, out, workspace)

    @abc.abstractmethod
    def _run(
        self,
        inputs: Inputs,
        options: Options,
        out: Tensor | None,
        workspace: Tensor | None,
    ) -> Tensor: ...


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Batch:
    """A call's arguments, with one row for each token.

    The library checks a call as it runs it. These are checked beforehand, to be sent elsewhere.
    """

    def __init__(
        self,
        call: str,
        hidden: int,
        device: torch.device,
        inputs: Inputs,
        options: Options,
        out: Tensor | None,
    ) -> None:
        self._call, self._device, self.options = call, device, options
        x, ids, weights = inputs
        self._leading = tuple(arguments.tensor(call, "x", x).shape[:-1])
        self.tokens, self.top_k = math.prod(self._leading), top_k_of(call, ids)
        self.x = self._rows("x", x, (*_VALUES, FP8), hidden)
        self.ids = self._rows("ids", ids, (torch.int32, torch.int64), self.top_k)
        if not 1 <= self.top_k <= _MAX_TOP_K:
            raise self._misshapen("ids", ids, f"[..., top_k], with top_k from 1 to {_MAX_TOP_K}")
        self.weights = self._rows("weights", weights, (*_VALUES, torch.float64, FP8), self.top_k)
        self.x_scale = self._block_scales(options.spec(call, x)[0])
        if not math.isfinite(options.scale):
            raise ValueError(f"{call}: scale is {options.scale}, but must be finite.")

        self._add = self.dead = None
        if options.add is not None:
            if not options.combine:
                raise ValueError(f"{call}: add was given, but combine=False leaves no sum for it.")
            self._add = self._rows("add", options.add, _VALUES, hidden)
        if options.live_tokens is not None:
            live = self._typed("live_tokens", options.live_tokens, (torch.int32,))
            if live.numel() != 1:
                raise self._misshapen("live_tokens", live, "a scalar")
            self.dead = torch.arange(self.tokens, device=device)[:, None] >= live.view(())
            self.ids = self.ids.masked_fill(self.dead, -1)
        #: That of each token's result.
        self.row_shape = (hidden,) if options.combine else (self.top_k, hidden)
        self.result = options.result(call, x, self.top_k, out)
        self._rows("out", self.result, _VALUES, *self.row_shape)
        if out is not None:
            self._check_writable(out)

    def finish(self, sums: Tensor) -> Tensor:
        """Fills the result from `[tokens, ...]` sums, with one rounding. Call it in no_grad."""
        result = self.result
        if self._add is not None:
            torch.add(sums.float().view_as(result), self._add.reshape_as(result), out=result)
        else:
            result.copy_(sums.view_as(result))
        if self.dead is not None:
            axes = len(self.row_shape)
            result.masked_fill_(self.dead.view(*result.shape[:-axes], *[1] * axes), 0)
        return result

    def check_workspace(self, workspace: Tensor, needed_bytes: int) -> None:
        arguments.tensor(self._call, "workspace", workspace)
        self._typed("workspace", workspace, (workspace.dtype,))
        if workspace.nbytes < needed_bytes or not workspace.is_contiguous():
            raise ValueError(
                f"{self._call}: workspace has {workspace.nbytes} bytes, with strides "
                f"{list(workspace.stride())}, but this call needs {needed_bytes} contiguous ones."
            )

    def _check_writable(self, out: Tensor) -> None:
        """PyTorch would refuse it only at the end, when the other ranks have gone on."""
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                f"{self._call}: out was made in inference mode, so it can be written only there."
            )
        span = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride < span and out.numel():
                raise ValueError(
                    f"{self._call}: out has shape {list(out.shape)}, but its strides "
                    f"{list(out.stride())} make its elements overlap, and it is written."
                )
            span += stride * (size - 1)

    def _typed(self, name: str, value: object, dtypes: Sequence[torch.dtype]) -> Tensor:
        tensor = arguments.tensor(self._call, name, value)
        if tensor.dtype not in dtypes or tensor.layout != torch.strided:
            raise TypeError(
                f"{self._call}: {name} has dtype {tensor.dtype} and layout {tensor.layout}, but "
                f"must be a plain tensor of {' or '.join(map(str, dtypes))}."
            )
        if tensor.device != self._device:
            raise ValueError(
                f"{self._call}: {name} is on {tensor.device}, but must be on {self._device}."
            )
        return tensor.detach()

    def _rows(self, name: str, value: object, dtypes: Sequence[torch.dtype], *row: int) -> Tensor:
        tensor = self._typed(name, value, dtypes)
        leading = tensor.shape[: -len(row)]
        is_flat = min(len(leading), len(self._leading)) <= 1 and math.prod(leading) == self.tokens
        if tensor.shape[-len(row) :] != row or not (is_flat or leading == self._leading):
            raise self._misshapen(name, tensor, str([*self._leading, *row]))
        return tensor.reshape(self.tokens, *row)

    def _block_scales(self, given: object) -> Tensor | None:
        """FP32 `[tokens, blocks]`, from any form of `x_scale`."""
        if (given is None) == (self.x.dtype == FP8):
            raise ValueError(
                f"{self._call}: x_scale {'is missing' if given is None else 'was given'}, and x is "
                f"{self.x.dtype}. FP8 x, and no other, needs a scale."
            )
        if given is None:
            return None
        scales = self._typed("x_scale", given, (*_VALUES, *_E8M0))
        scales = (scales.view(_E8M0[0]) if scales.dtype in _E8M0 else scales).float()
        grid = (self.tokens, -(-self.x.shape[1] // SCALE_COLS))
        if scales.shape[-1:] == grid[1:] and scales.numel() == math.prod(grid):
            return scales.reshape(grid)
        if scales.numel() not in (1, self.tokens):
            raise self._misshapen("x_scale", scales, f"a scalar, [{self.tokens}] or {list(grid)}")
        return scales.reshape(-1, 1).expand(grid)

    def _misshapen(self, name: str, tensor: Tensor, expected: str) -> ValueError:
        return ValueError(
            f"{self._call}: {name} has shape {list(tensor.shape)}, but must be {expected}."
        )
