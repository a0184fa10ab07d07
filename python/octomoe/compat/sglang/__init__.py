"""SGLang's MoE functions: those of 0.5.9, with the arguments that later releases added."""

from octomoe.compat.sglang.config import MoeRunnerConfig, StandardTopKOutput
from octomoe.compat.sglang.experts import fused_experts_cpu, fused_experts_impl
from octomoe.compat.sglang.wrappers import (
    fused_experts,
    fused_moe,
    inplace_fused_experts,
    outplace_fused_experts,
)

__all__ = [
    "MoeRunnerConfig",
    "StandardTopKOutput",
    "fused_experts",
    "fused_experts_cpu",
    "fused_experts_impl",
    "fused_moe",
    "inplace_fused_experts",
    "outplace_fused_experts",
]
