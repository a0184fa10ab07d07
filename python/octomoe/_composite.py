"""What is called like `Experts`, but adds up the results of several."""

import abc

import torch
from torch import Tensor

from octomoe._call import Inputs, Options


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
        """As `Experts.__call__`. `torch.compile` breaks its graph here."""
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
