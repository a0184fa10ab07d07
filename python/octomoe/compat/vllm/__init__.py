"""vLLM's MoE functions: those of 0.8.5, with the arguments that later releases added."""

from octomoe.compat.vllm.experts import (
    cutlass_moe_fp8,
    deep_gemm_moe_fp8,
    fused_experts,
    fused_experts_cpu,
)
from octomoe.compat.vllm.routing import fused_topk, grouped_topk, moe_align_block_size

__all__ = [
    "cutlass_moe_fp8",
    "deep_gemm_moe_fp8",
    "fused_experts",
    "fused_experts_cpu",
    "fused_topk",
    "grouped_topk",
    "moe_align_block_size",
]
