"""The MoE functions of vLLM, SGLang and FlashInfer, under their own names and arguments."""

from octomoe.compat import flashinfer, sglang, vllm

__all__ = ["flashinfer", "sglang", "vllm"]
