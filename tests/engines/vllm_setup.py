"""What vLLM must find in the environment when it is imported, here and in child processes."""

import importlib.util
import os

import pytest
import torch

os.environ |= {
    "OCTOMOE_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    # Its model runner has Triton kernels. These let them run without triton-cpu.
    os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # Two ranks may share a NUMA node.

needs_its_kernels = pytest.mark.skipif(
    DEVICE == "cpu" and not importlib.util.find_spec("vllm._C_AVX2"),
    reason="there is no GPU, and this is not vLLM's CPU build",
)
