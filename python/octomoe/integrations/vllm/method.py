"""The quantisation methods that run a vLLM layer on octomoe."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import replace_parameter
from vllm.v1.worker.workspace import current_workspace_manager

from octomoe._nan_codes import refuse_nan_experts
from octomoe.compat._description import Gating, Stack
from octomoe.experts import Experts, moe
from octomoe.integrations._budget import Offload, creating_on_host
from octomoe.integrations._plugins import Kept
from octomoe.integrations.vllm import block, routing, weights
from octomoe.integrations.vllm.kernel import BatchedKernel, TokenKernel
from octomoe.integrations.vllm.schemes import Scheme
from octomoe.router import Router

_MX_BLOCK = 32
_LONG_BATCH = 8192


class Method(FusedMoEMethodBase):
    """Runs a layer, in one of two ways.

    Where no tokens are exchanged and we have the routing rule, one call goes from the logits to
    the result, which vLLM calls monolithic. Otherwise vLLM routes, and we are its modular kernel.
    Either way it runs the shared experts and talks to the other ranks.
    """

    supports_eplb = True
    is_monolithic = False
    moe_kernel: Any
    offload: Offload | None = None  #: With `OCTOMOE_GPU_BYTES`.

    def adopt(self, scheme: Scheme, gating: Gating) -> None:
        self.scheme, self.gating = scheme, gating
        self.experts_cls = BatchedKernel if self.moe.activation_format.is_batched else TokenKernel
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._experts: Kept[Experts] = Kept()
        self._fused: Kept[tuple[Router, int]] = Kept()

    def join(self, runner: Any) -> None:
        """Called once the layer's router and gate are known."""
        config, self._runner = self.moe, runner
        self.is_monolithic = (
            config.dp_size == config.pcp_size == config.sp_size == 1
            and self.offload is None
            and not get_current_vllm_config().aux_output_config.enable_return_routed_experts
            and routing.rule_of(runner.router) is not None
        )
        if torch.device(config.device).type == "cpu":
            # There vLLM would trace into the layer. On a GPU it is one of these operators.
            ops, shared = torch.ops.vllm, runner.shared_experts is not None
            runner._forward_entry = ops.moe_forward_shared if shared else ops.moe_forward
        elif runner.gate is not None and not self._batch_invariant:
            routing.take_small_products(runner.gate)
            if self.is_monolithic:
                layer = runner.routed_experts
                block.take(runner, lambda: (self._routing(layer)[0], self.experts(layer)))

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """What the prepare step does to the tokens. DeepEP sends them as FP8, for FP8 blocks."""
        config = self.moe
        deepep = config.moe_parallel_config.use_all2all_kernels and (
            not config.use_ag_rs_all2all_kernels
        )
        if deepep and (self.scheme.format, self.scheme.block) == ("fp8", (128, 128)):
            return FusedMoEQuantConfig.make(torch.float8_e4m3fn, block_shape=[128, 128])
        return FusedMoEQuantConfig.make()

    def _start(self, layer: Any) -> None:
        """Has a bad layer refused now, rather than at its first call."""
        if offload := self._split():
            offload.mark_stale()
            if offload.hybrid is None:  # In a reload, the parameters may now be temporary ones.
                self.experts(layer)
        refuse_nan_experts(self._describe(layer), f"octomoe: {layer.layer_name}")
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_moe_kernel(
                self.moe_quant_config,
                self.moe,
                self.experts_cls,
                layer._expert_routing_tables(),
                experts_kwargs={"experts": functools.partial(self.experts, layer)},
            )

    def _split(self) -> Offload | None:
        return self.offload if self.offload and self.offload.is_split() else None

    def _describe(self, layer: Any) -> Experts:
        gate_up, down = weights.matrices(layer, self.scheme)
        table = layer.expert_map
        experts = Stack(
            gate_up,
            down,
            self.gating,
            self.scheme.precision,
            expert_map=None if table is None else table.to(down.data.device),
        ).experts()
        if not self._batch_invariant:
            return experts
        # One precision must serve every batch, and the long ones have the most to lose.
        precision = experts.explain(_LONG_BATCH, self.moe.experts_per_token).precision
        return dataclasses.replace(experts, batch_invariant=True, precision=precision)

    def experts(self, layer: Any) -> Any:
        """An Experts, or under a budget a Hybrid."""
        if offload := self._split():
            return offload.experts(lambda: self._describe(layer))
        tensors = (*layer._parameters.values(), layer.expert_map)
        return self._experts.get(tensors, lambda: self._describe(layer))

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Any:
        name = self.scheme.data.name
        return self.moe_kernel.apply(
            x,
            getattr(layer, f"w13_{name}"),
            getattr(layer, f"w2_{name}"),
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )

    def _routing(self, layer: Any) -> tuple[Router, int]:
        """The rule, and the bytes of workspace that the largest batch needs."""
        own = self._runner.router

        def prepare() -> tuple[Router, int]:
            rule = routing.rule_of(own)
            assert rule is not None
            most = self.moe.max_num_tokens
            return rule.router(), self.experts(layer).workspace_bytes(most, rule.top_k)

        return self._fused.get([getattr(own, "e_score_correction_bias", None)], prepare)

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        experts, most = self.experts(layer), self.moe.max_num_tokens
        router, size = self._routing(layer)
        workspace = None
        if x.is_cuda and len(x) <= most:  # Always the most, so that the memory profile counts it.
            (workspace,) = current_workspace_manager().get_simultaneous(((size,), torch.uint8))
        return moe(
            x,
            router_logits,
            router,
            experts,
            weight_on="input" if layer.apply_router_weight_on_input else "output",
            workspace=workspace,
            padding=get_moe_padding_mask(len(x)),
        )


class OctomoeMethod(Method):
    """For weights that the checkpoint has in their final format."""

    supports_pre_processed_weights = True

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> Any:
        shard = intermediate_size_per_partition
        if self.weight_dtype == "gpt_oss_mxfp4":  # Its loader cuts shards between scale blocks.
            shard += -shard % _MX_BLOCK
        return super().maybe_roundup_sizes(hidden_size, shard, *args, **kwargs)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        with creating_on_host() if self.offload else contextlib.nullcontext():
            weights.create(layer, self.scheme, num_experts, params_dtype, attributes)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._start(layer)


class _Online(Method):
    """Goes before one of vLLM's online methods, which still loads and quantises the weights."""

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, **_: Any
    ) -> None:
        for name, data, scale in (("w13", w13, w13_scale), ("w2", w2, w2_scale)):
            replace_parameter(layer, f"{name}_weight", data)
            replace_parameter(layer, f"{name}_{self.scheme.scale.name}", scale)
        self._start(layer)


def in_place_of(own: Any, scheme: Scheme, gating: Gating) -> Method:
    """`own` is the method that vLLM would use."""
    if isinstance(own, OnlineMoEMethodBase):
        ours: Method = object.__new__(type(type(own).__name__, (_Online, type(own)), {}))
        ours.__dict__.update(vars(own))
    else:
        ours = OctomoeMethod(own.moe)
        ours.weight_dtype = getattr(own, "weight_dtype", "")  # gpt-oss's loader reads it.
    ours.adopt(scheme, gating)
    return ours
