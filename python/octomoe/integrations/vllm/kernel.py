"""octomoe as the experts of vLLM's modular kernel, between its prepare and finalize steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from octomoe.experts import Experts
from octomoe.hybrid.experts import Hybrid

_Shapes = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


class _Kernel(mk.FusedMoEExpertsModular):
    def __init__(self, experts: Callable[[], Any], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.experts = experts

    # vLLM's oracles ask these. They never see this class: `choice` has decided.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = staticmethod(lambda *_: True)
    _supports_parallel_config = staticmethod(lambda _: True)

    def _shapes(self, rows: int, top_k: int, out: tuple[int, ...]) -> _Shapes:
        """The first workspace is `out`'s memory. On the CPU we keep one of our own."""
        if torch.device(self.moe_config.device).type == "cpu":
            return (0,), (0,), out
        layer: Experts | Hybrid = self.experts()
        on_gpu = layer.gpu_experts if isinstance(layer, Hybrid) else layer
        # Hybrids that are given one workspace share their host memory too, so it is never empty.
        size = 1 if on_gpu is None else on_gpu.workspace_bytes(rows, top_k)
        return (rows, out[-1]), (-(-size // self.moe_config.in_dtype.itemsize),), out


class TokenKernel(_Kernel):
    """Takes tokens with their ids, of which -1 marks padding, and returns their weighted sums."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> Any:
        return mk.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, hidden: int, top_k: int, *__: Any) -> _Shapes:
        # The most from the first call on, so that vLLM's memory profile counts it.
        most = self.moe_config.max_num_tokens * self.moe_config.dp_size
        return self._shapes(max(tokens, most), top_k, (tokens, hidden))

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        self.experts()(
            hidden_states,
            topk_ids,
            topk_weights,
            x_scale=a1q_scale,
            weight_on="input" if apply_router_weight_on_input else "output",
            out=output,
            workspace=workspace2 if output.is_cuda else None,
        )


class BatchedKernel(_Kernel):
    """Takes a slab of rows for each expert, as DeepEP's low-latency mode sends them."""

    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, capacity: int, _: int, hidden: int, *__: Any) -> _Shapes:
        experts = self.moe_config.num_local_experts
        return self._shapes(experts * capacity, 1, (experts, capacity, hidden))

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        **_: Any,
    ) -> None:
        self.experts().grouped(
            hidden_states,
            None,
            expert_tokens_meta.expert_num_tokens[: len(hidden_states)],
            x_scale=a1q_scale,
            out=output,
            workspace=workspace2 if output.is_cuda else None,
        )
