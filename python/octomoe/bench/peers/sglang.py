"""SGLang. On a GPU, its Triton kernel's two GEMMs, since its layer runs only inside its server."""

import functools
import importlib
from collections import OrderedDict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

import octomoe as om
from octomoe.bench.peers import packed_cpu, source, triton_gemms
from octomoe.bench.peers.contender import Contender
from octomoe.bench.peers.triton_gemms import Config, Engine, Gemm, is_per_channel


@functools.cache
def _kernels() -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    names = ["write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_kernel"]
    names += ["should_enable_swap_ab", "_set_triton_tma_allocator", "_get_b_tma_desc_cached"]
    stand_ins = {
        "TensorDescriptor": TensorDescriptor,
        "_B_DESC_CACHE": OrderedDict(),
        "_B_DESC_CACHE_MAX": 1,  # An entry keeps its weights alive.
        "_TMA_ALLOCATOR_SET": False,
        "_is_cuda": True,
        "_use_aiter": False,
        "padding_size": 0,
        "is_sm90_supported": lambda: True,
        "is_arch_support_pdl": lambda: True,
        "is_batch_invariant_mode_enabled": lambda: False,
        "scaled_fp8_quant": lambda codes, scales, **_: (codes, scales),
    }
    return source.load("sglang", "kernels/ops/moe/fused_moe_triton_kernels.py", names, stand_ins)


@functools.cache
def _configs(card: str = "") -> Any:
    mode = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    stand_ins = {
        "get_exec": lambda: mode,
        "get_device_name": lambda: card,
        "_use_low_smem_fp8_default": lambda: False,
        "_is_hip": False,
        "_is_xpu": False,
    }
    file = "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py"
    names = ["get_config_file_name", "get_moe_configs", "get_default_config"]
    return source.load("sglang", file, names, stand_ins)


def _invoke(gemm: Gemm) -> None:
    config = dict(gemm.config)
    weights_by_tma = config.pop("USE_TMA", False)
    _kernels().invoke_fused_moe_kernel(
        **gemm.arguments,
        config=config,
        bias=None,
        B_zp=None,
        topk_ids=gemm.ids,
        a_use_tma=gemm.rows_in_order and gemm.down,
        b_use_tma=gemm.rows_in_order if gemm.down else weights_by_tma,
        c_sorted=gemm.rows_in_order and not gemm.down,
        filter_expert=False,
    )


def _tuned(card: str, down: om.Weight, for_down: bool) -> dict[int, Config] | None:
    held, _, intermediate = down.data.shape
    block = down.block or (0, 0)
    table: dict[int, Config] | None = _configs(card).get_moe_configs(
        held, intermediate, "fp8_w8a8", *block, is_per_channel(down), for_down, False
    )
    return table


def _default(down: om.Weight, tokens: int, top_k: int) -> Config:
    held, hidden, intermediate = down.data.shape
    sizes = (tokens, held, intermediate, hidden, top_k)
    return dict(_configs().get_default_config(*sizes, "fp8_w8a8", False, down.block))


def contenders(copies: Sequence[om.Experts]) -> list[Contender]:
    if not copies[0].down.data.is_cuda:
        importlib.import_module("sgl_kernel")
        return [packed_cpu.contender("sglang", torch.ops.sgl_kernel, copies)]
    return [triton_gemms.contender("sglang", Engine(_invoke, _tuned, _default), copies)]
