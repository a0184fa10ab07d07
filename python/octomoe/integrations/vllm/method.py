"""The quantisation method that runs a vLLM layer on octomoe."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

from octomoe.compat import _calls
from octomoe.compat._description import Gating, Stack
from octomoe.integrations.vllm.weights import Scheme


class OctomoeMethod(FusedMoEMethodBase):
    """vLLM still routes, applies the routed scale, runs shared experts and talks to other ranks."""

    supports_eplb = True
    supports_pre_processed_weights = True

    def __init__(self, moe: Any, scheme: Scheme, gating: Gating) -> None:
        super().__init__(moe)
        self.scheme, self.gating = scheme, gating
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self.scheme.create(layer, num_experts, params_dtype, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Changes nothing, but has a bad layer refused now rather than at its first call."""
        self.stack(layer).experts()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """None: it would only tell vLLM's own kernels how to quantise."""

    def stack(self, layer: Any) -> Stack:
        return Stack(
            *self.scheme.matrices(layer),
            self.gating,
            "auto",
            expert_map=layer.expert_map,
            batch_invariant=self.batch_invariant,
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> Tensor:
        stack, inputs = self.stack(layer), (x, topk_ids, topk_weights)
        weight_on = "input" if layer.apply_router_weight_on_input else "output"
        if not is_workspace_manager_initialized():  # Its CPU worker has none, and traces this call.
            return _calls.run(stack, inputs, _calls.result_for(x, False), weight_on=weight_on)
        # The largest size from the first call on, so that vLLM's memory profile counts it.
        experts = stack.experts()
        size = experts.workspace_bytes(max(len(x), self.moe.max_num_tokens), topk_ids.shape[1])
        (workspace,) = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
        return experts(*inputs, weight_on=weight_on, workspace=workspace)
