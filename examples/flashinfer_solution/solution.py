"""DeepSeek-V3's layer on one rank of eight: FlashInfer-Bench's FP8 block-scale MoE."""

from torch import Tensor

from octomoe.compat.flashinfer import trtllm_fp8_block_scale_moe


def run(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    local_expert_offset: int | Tensor,
    routed_scaling_factor: float | Tensor,
) -> Tensor:
    """To capture it in a graph, pass the last two as numbers or as tensors on the CPU."""
    return trtllm_fp8_block_scale_moe(
        routing_logits,
        routing_bias,
        hidden_states,
        hidden_states_scale,
        gemm1_weights,
        gemm1_weights_scale,
        gemm2_weights,
        gemm2_weights_scale,
        num_experts=256,
        top_k=8,
        n_group=8,
        topk_group=4,
        intermediate_size=gemm2_weights.shape[2],
        local_expert_offset=int(local_expert_offset),
        local_num_experts=32,
        routed_scaling_factor=float(routed_scaling_factor),
        routing_method_type=2,
    )
