"""Running both sides of a layer at once."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from octomoe import _arguments as arguments
from octomoe import _native
from octomoe._autograd import forbid_backward
from octomoe._batch import Batch
from octomoe._call import Inputs, Options, top_k_of
from octomoe._composite import Composite, is_capturing
from octomoe._nests import node
from octomoe._subset import held_ids, stated_total
from octomoe.experts import Experts
from octomoe.hybrid import use
from octomoe.hybrid.break_even import FEW_ROWS, break_even_rows
from octomoe.hybrid.streaming import Stream

_CALL = "Hybrid"

#: How long a graph waits for the host before it fails. A long batch is given more.
PATIENCE_S = 30.0
MOST_THREADS = 4096


@node
@dataclass(frozen=True, eq=False)
class Hybrid(Composite):
    """Called like `experts`, on GPU tensors, eagerly or in a CUDA graph.

    Attributes:
        gpu_experts: Those on the GPU, or None if there are none. Until a module that holds them is
            moved there they may be on the CPU, and so are a call's tensors.
        cpu_experts: The others, by `first_expert` or `expert_map`. They stream faster if pinned.
        stream: Whether to copy the host experts that a call uses to the GPU, and run them there.
            By default a long batch does when that is faster, unless a side is `batch_invariant`.
            A captured call never does.
        threads: For the host's side. By default it has `torch.get_num_threads()`.
    """

    gpu_experts: Experts | None
    cpu_experts: Experts
    _: KW_ONLY
    stream: bool | None = None
    threads: int | None = None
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
        threads = arguments.optional_integer(_CALL, "threads", self.threads)
        if threads is not None and not 1 <= threads <= MOST_THREADS:
            raise ValueError(f"Hybrid: threads is {threads}, but must be from 1 to {MOST_THREADS}.")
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
        # This is several times as quick as its public form.
        if x.is_cuda and (place := x.get_device()) != torch._C._cuda_getDevice():
            with torch.cuda.device(place):
                return self._run(inputs, options, out, workspace)
        is_captured = is_capturing(x.device)
        if is_captured and self.stream:
            raise RuntimeError(
                "Hybrid: stream is True, but in a CUDA graph it must be None or False, since the "
                "ids decide what is copied."
            )
        if workspace is not None:
            arguments.tensor(_CALL, "workspace", workspace)
        result = None
        if self.stream or (ids.numel() >= self._long_slots and x.is_cuda and not is_captured):
            result = self._streamed_if_faster(self._checked(inputs, options, out), workspace)
        if result is None:
            result = options.result(_CALL, x, top_k_of(_CALL, ids), out)
            self._on_host((*inputs, result), options, workspace, is_captured=is_captured)
            if out is not None:
                increment_version(out)
        if not torch.is_grad_enabled():
            return result
        return forbid_backward(result, (*inputs, options.add, *self._tensors))

    def _checked(self, inputs: Inputs, options: Options, out: Tensor | None) -> Batch:
        x = arguments.tensor(_CALL, "x", inputs[0])
        anchor = x if self.gpu_experts is None and x.is_cuda else self.sides[0].down.data
        return Batch(_CALL, self.cpu_experts, anchor, inputs, options, out)

    def _on_host(
        self,
        tensors: tuple[Tensor, ...],
        options: Options,
        workspace: Tensor | None,
        *,
        is_captured: bool,
    ) -> None:
        gpu, threads = self.gpu_experts, self.threads or torch.get_num_threads()
        patience_s = PATIENCE_S if is_captured else math.inf  # The caller itself may be paused.
        _native.run_hybrid(
            None if gpu is None else gpu._kept,
            (self.cpu_experts._kept, use.counts_of(self.cpu_experts), threads, patience_s),
            tensors,
            options.spec(_CALL, tensors[0]),
            workspace,
            is_captured,
        )

    def _streamed_if_faster(self, batch: Batch, workspace: Tensor | None) -> Tensor | None:
        least = 0 if self.stream else self._break_even_rows(batch.x.device)
        # Counting takes half a millisecond, which a batch that is far too short is spared.
        if 2 * batch.ids.numel() < least * self._total:
            return None
        ids = batch.ids.cpu()
        stream = Stream(self.cpu_experts, ids)
        if stream.mean_rows < least:
            return None
        use.count(self.cpu_experts, ids)
        with torch.no_grad():
            return self._streamed(batch, stream, workspace)

    def _streamed(self, batch: Batch, stream: Stream, workspace: Tensor | None) -> Tensor:
        gpu, x, weights = self.gpu_experts, batch.x, batch.weights
        options = batch.options._replace(x_scale=batch.x_scale, add=None, live_tokens=None)
        sums = x.new_zeros((batch.tokens, *batch.row_shape), dtype=torch.float32)
        max_sms = None if gpu is None else gpu.max_sms
        with stream.groups(x.device, num_experts=self._total, max_sms=max_sms) as groups:
            if gpu is not None:
                gpu._run(None, (x, batch.ids, weights), options, sums, workspace)
            # An engine has counted its workspace, and would not expect a second one.
            room = 0 if gpu is None or workspace is None else workspace.nbytes
            for group, ids in groups:
                fits = 0 < group.workspace_bytes(batch.tokens, batch.top_k) <= room
                inputs, scratch = (x, ids, weights), workspace if fits else None
                if options.combine:
                    group._run(None, inputs, options._replace(add=sums), sums, scratch)
                else:
                    sums += group._run(None, inputs, options, sums.clone(), scratch)
        return batch.finish(sums)

    def _break_even_rows(self, device: torch.device) -> float:
        def alone(stream: bool) -> Hybrid:
            table = self.cpu_experts.expert_map  # With another, these calls count as no use.
            own = replace(self.cpu_experts, expert_map=None if table is None else table.clone())
            return Hybrid(None, own, stream=stream, threads=self.threads)

        return break_even_rows(self.cpu_experts, device, alone, self.threads)
