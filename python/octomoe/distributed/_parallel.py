"""What expert and tensor parallelism have in common."""

import abc

import torch
import torch.distributed as dist
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe._autograd import forbid_backward
from octomoe._batch import Batch
from octomoe._call import Inputs, Options
from octomoe._composite import Composite
from octomoe._subset import stated_total
from octomoe.distributed._ranks import Facts, Ranks
from octomoe.experts import Experts


class Parallel(Composite):
    experts: Experts  #: This rank's.

    def __init__(self, experts: Experts, group: "dist.ProcessGroup | None") -> None:
        self._name, self.experts, self.group = type(self).__name__, experts, group
        device = experts.down.data.device if isinstance(experts, Experts) else torch.device("cpu")
        self._ranks = Ranks(self._name, group, device)

    @property
    def _has_every_process(self) -> bool:
        """Otherwise other groups may hold the rest of the layer, for the caller to add."""
        return self._ranks.world == dist.get_world_size()

    def _layer_facts(self) -> Facts:
        experts = arguments.instance(self._name, "experts", self.experts, Experts)
        first = experts.gate_up if isinstance(experts.gate_up, tuple) else (experts.gate_up,)
        return {
            "the class": self._name,
            "the device": self._ranks.device.type,
            "hidden": experts.down.shape[1],
            "num_experts": stated_total(experts),
            "gate_up.format": first[0].format,
            "down.format": experts.down.format,
            "layout": experts.layout,
            "precision": experts.precision,
            "batch_invariant": experts.batch_invariant,
            **{
                f"activation.{name}": "a tensor" if isinstance(value, Tensor) else value
                for name, value in vars(experts.activation).items()
            },
        }

    def _run(
        self,
        inputs: Inputs,
        options: Options,
        out: Tensor | None,
        workspace: Tensor | None,
    ) -> Tensor:
        experts, ranks = self.experts, self._ranks
        with ranks.failing_together(ranks.agree):
            batch = Batch(self._name, experts, experts.down.data, inputs, options, out)
        facts: Facts = {
            "top_k": batch.top_k,
            "x's dtype": str(batch.x.dtype),
            "the partial sums' dtype": str(_sum_dtype(batch)),
            "scale": float(options.scale),
            "weight_on": options.weight_on,
            "combine": options.combine,
        }
        with torch.no_grad():
            result = batch.finish(self._sums(batch, facts, workspace))
        return forbid_backward(result, (*inputs, options.add, *experts._packed.tensors))

    @abc.abstractmethod
    def _sums(self, batch: Batch, facts: Facts, workspace: Tensor | None) -> Tensor:
        """Over all ranks, without `add`. Its first collective is `agree`."""

    def _partial_sums(
        self,
        batch: Batch,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        x_scale: Tensor | None,
        workspace: Tensor | None,
    ) -> Tensor:
        """This rank's, for these rows, with the options of `batch`."""
        options = batch.options._replace(x_scale=x_scale, add=None, live_tokens=None)
        out = x.new_empty((len(x), *batch.row_shape), dtype=_sum_dtype(batch))
        return self.experts._run(None, (x, ids, weights), options, out, workspace)


def _sum_dtype(batch: Batch) -> torch.dtype:
    """Never FP16, which parts could overflow though their sum fits."""
    return torch.float32 if batch.result.dtype == torch.float32 else torch.bfloat16
