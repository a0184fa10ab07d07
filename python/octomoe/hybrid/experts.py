"""Running both sides of a layer at once."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe import _native
from octomoe._autograd import forbid_backward
from octomoe._batch import Batch
from octomoe._call import Inputs, Options, top_k_of
from octomoe._composite import Composite, is_capturing
from octomoe._nests import node
from octomoe._subset import held_ids, stated_total
from octomoe.experts import Experts
from octomoe.hybrid.break_even import FEW_ROWS, break_even_rows
from octomoe.hybrid.staging import Staging
from octomoe.hybrid.streaming import Stream

_CALL = "Hybrid"


@node
@dataclass(frozen=True, eq=False)
class Hybrid(Composite):
    """Called like `experts`, on GPU tensors. A call waits for its inputs, so no graph captures it.

    Attributes:
        gpu_experts: Those on the GPU, or None if there are none. Until a module that holds them is
            moved there they may be on the CPU, and so are a call's tensors.
        cpu_experts: The others, by `first_expert` or `expert_map`. They stream faster if pinned.
        stream: Whether to copy the host experts that a call uses to the GPU, and run them there.
            By default a long batch does when that is faster, unless a side is `batch_invariant`.
    """

    gpu_experts: Experts | None
    cpu_experts: Experts
    _: KW_ONLY
    stream: bool | None = None
    # Each object has its own. So declared, they are no fields.
    _total: ClassVar[int]
    _tensors: ClassVar[list[Tensor]]
    _long_slots: ClassVar[float]  #: From which a batch is considered for streaming.

    def __post_init__(self) -> None:
        gpu, cpu = self.gpu_experts, self.cpu_experts
        if not arguments.instance(_CALL, "cpu_experts", cpu, Experts).down.data.is_cpu:
            raise ValueError(
                f"Hybrid: cpu_experts is on {cpu.down.data.device}, but must be on the CPU."
            )
        if self.stream is not None:
            arguments.flag(_CALL, "stream", self.stream)
        held = held_ids(cpu)
        if gpu is not None:
            hidden = arguments.instance(_CALL, "gpu_experts", gpu, Experts).down.shape[1]
            if hidden != cpu.down.shape[1]:
                raise ValueError(
                    f"Hybrid: cpu_experts has a hidden size of {cpu.down.shape[1]}, but must have "
                    f"that of gpu_experts, {hidden}."
                )
            if both := set(held).intersection(held_ids(gpu)):
                raise ValueError(
                    f"Hybrid: expert {min(both)} is in gpu_experts and in cpu_experts, but must be "
                    "in one. Give each its first_expert or expert_map."
                )
        sides = self.sides
        total = max(stated_total(side) or side.first_expert + len(side.down.data) for side in sides)
        total = max(total, len(cpu.down.data))
        chooses = held and self.stream is None and not any(side.batch_invariant for side in sides)
        vars(self).update(
            _total=total,
            _tensors=[tensor for side in sides for tensor in side._packed.tensors],
            _long_slots=FEW_ROWS * total if chooses else math.inf,
        )

    @property
    def sides(self) -> tuple[Experts, ...]:
        """Those that are there, the GPU's first."""
        return tuple(side for side in (self.gpu_experts, self.cpu_experts) if side is not None)

    def _run(
        self, inputs: Inputs, options: Options, out: Tensor | None, workspace: Tensor | None
    ) -> Tensor:
        x, ids, _ = inputs
        if not (isinstance(x, Tensor) and isinstance(ids, Tensor)):
            self._checked(inputs, options, out)
        queue = None
        if x.is_cuda:  # These are several times as quick as their public forms.
            if (place := x.get_device()) != torch._C._cuda_getDevice():
                with torch.cuda.device(place):
                    return self._run(inputs, options, out, workspace)
            queue = torch._C._cuda_getCurrentRawStream(place)
        if queue and is_capturing(x.device):  # The default stream, which is 0, never is.
            raise RuntimeError("Hybrid: a CUDA graph cannot capture a call that runs on the host.")
        if workspace is not None:
            arguments.tensor(_CALL, "workspace", workspace)
        if self.stream or (ids.numel() >= self._long_slots and x.is_cuda):
            batch = self._checked(inputs, options, out)
            if (result := self._streamed_if_faster(batch, workspace)) is not None:
                return forbid_backward(result, (*inputs, options.add, *self._tensors))
        return self._on_host(inputs, options, out, workspace, queue)

    def _checked(self, inputs: Inputs, options: Options, out: Tensor | None) -> Batch:
        x = arguments.tensor(_CALL, "x", inputs[0])
        anchor = x if self.gpu_experts is None and x.is_cuda else self.sides[0].down.data
        return Batch(_CALL, self.cpu_experts, anchor, inputs, options, out)

    def _on_host(
        self,
        inputs: Inputs,
        options: Options,
        out: Tensor | None,
        workspace: Tensor | None,
        queue: int | None,
    ) -> Tensor:
        """Only the copy of the inputs comes before the host's work, and nothing after it: this
        thread checks the rest and queues the GPU's work, with the final sum, while the others
        start."""
        gpu, x = self.gpu_experts, inputs[0]
        if isinstance(options.x_scale, (int, float)):
            options = options._replace(x_scale=x.new_full((), options.x_scale, dtype=torch.float32))
        _, scale, weight_on, combine, _, _, *absent = spec = options.spec(_CALL, x)
        staging = Staging.send(
            (*inputs, options.x_scale, options.add if gpu is None else None, options.live_tokens),
            (queue, combine),
            lambda: self._checked(inputs, options, None).result,
        )

        def drive_gpu() -> Tensor:
            if out is None:
                result = options.result(_CALL, x, top_k_of(_CALL, inputs[1]), None)
            else:
                result = self._checked(inputs, options, out).result
            if gpu is None:
                result.copy_(staging.finished_sums())
            else:
                _native.run(gpu._kept, None, (*inputs, staging.gpu_sums), spec, workspace)
                torch.add(staging.gpu_sums, staging.finished_sums(), out=result)
            return forbid_backward(result, (*inputs, options.add, *self._tensors))

        *host_inputs, x_scale, add, live = staging.inputs
        return _native.run_beside(
            self.cpu_experts._kept,
            (*host_inputs, staging.host_sums),
            (x_scale, scale, weight_on, combine, add, live, *absent),
            drive_gpu,
            staging.finished,
        )

    def _streamed_if_faster(self, batch: Batch, workspace: Tensor | None) -> Tensor | None:
        least = 0 if self.stream else self._break_even_rows(batch.x.device)
        # Counting takes half a millisecond, which a batch that is far too short is spared.
        if 2 * batch.ids.numel() < least * self._total:
            return None
        stream = Stream(self.cpu_experts, batch.ids.cpu())
        with torch.no_grad():
            return self._streamed(batch, stream, workspace) if stream.mean_rows >= least else None

    def _streamed(self, batch: Batch, stream: Stream, workspace: Tensor | None) -> Tensor:
        gpu, x, weights = self.gpu_experts, batch.x, batch.weights
        options = batch.options._replace(x_scale=batch.x_scale, add=None, live_tokens=None)
        sums = x.new_zeros((batch.tokens, *batch.row_shape), dtype=torch.float32)
        max_sms = None if gpu is None else gpu.max_sms
        with stream.groups(x.device, num_experts=self._total, max_sms=max_sms) as groups:
            if gpu is not None:
                gpu._run(None, (x, batch.ids, weights), options, sums, workspace)
            for group, ids in groups:
                if options.combine:
                    group._run(None, (x, ids, weights), options._replace(add=sums), sums, None)
                else:
                    sums += group._run(None, (x, ids, weights), options, sums.clone(), None)
        return batch.finish(sums)

    def _break_even_rows(self, device: torch.device) -> float:
        def alone(stream: bool) -> Hybrid:
            return Hybrid(None, self.cpu_experts, stream=stream)

        return break_even_rows(self.cpu_experts, device, alone)
