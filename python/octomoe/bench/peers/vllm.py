"""vLLM. On a GPU, its Triton kernel: the whole layer where vLLM imports, or its two GEMMs alone."""

import functools
import importlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

import octomoe as om
from octomoe.bench.data import stacked_weights
from octomoe.bench.peers import packed_cpu, source, triton_gemms
from octomoe.bench.peers.contender import Contender, Layer, whole_layer
from octomoe.bench.peers.triton_gemms import Config, Engine, Gemm, is_per_channel

_FOLDER = "model_executor/layers/fused_moe"

_HOPPER = SimpleNamespace(
    is_cuda=lambda: True,
    is_rocm=lambda: False,
    is_device_capability=lambda capability: capability == 90,
    is_device_capability_family=lambda capability: capability == 90,
)


@functools.cache
def _from_source(card: str = "") -> Any:
    import triton.language

    utils = source.load(
        "vllm", f"{_FOLDER}/utils.py", ["enable_swap_ab"], {"current_platform": _HOPPER}
    )
    names = ["write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel"]
    names += ["get_config_file_name", "get_moe_configs", "get_default_config"]
    stand_ins = {
        "triton": triton,
        "tl": triton.language,
        "current_platform": _HOPPER,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        "enable_swap_ab": utils.enable_swap_ab,
        "get_device_name_as_file_name": lambda: card,
        # These serve descriptors that are made on the device, which FP8 weights never use.
        "resolve_moe_use_td": lambda: False,
        "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
        "set_triton_allocator": lambda _: None,
    }
    return source.load("vllm", f"{_FOLDER}/fused_moe.py", names, stand_ins)


def _invoke(gemm: Gemm) -> None:
    _from_source().invoke_fused_moe_triton_kernel(
        **gemm.arguments,
        config=gemm.config,
        A_is_sorted=gemm.rows_in_order and gemm.down,
        C_is_sorted=gemm.rows_in_order and not gemm.down,
    )


def _tuned(card: str, down: om.Weight, for_down: bool) -> dict[int, Config] | None:
    held, _, intermediate = down.data.shape
    table: dict[int, Config] | None = _from_source(card).get_moe_configs(
        held, intermediate, "fp8_w8a8", *(down.block or (0, 0)), for_down
    )
    return table


def _default(down: om.Weight, tokens: int, top_k: int) -> Config:
    held, hidden, intermediate = down.data.shape
    sizes = (tokens, held, intermediate, hidden, top_k)
    return dict(_from_source().get_default_config(*sizes, "fp8_w8a8", down.block))


def _layer(fused_moe: Any, config: Any, experts: om.Experts) -> Layer:
    gate_up, down = stacked_weights(experts)
    held, total = len(down.data), experts.num_experts or len(down.data)
    ids = torch.arange(total, dtype=torch.int32, device=down.data.device)
    options = {
        "global_num_experts": total,
        "expert_map": ids.where(ids < held, -1) if held < total else None,
        "quant_config": config.fp8_w8a8_moe_quant_config(
            gate_up.scale,
            down.scale,
            per_act_token_quant=is_per_channel(down),
            per_out_ch_quant=is_per_channel(down),
            block_shape=down.block and list(down.block),
        ),
    }
    return lambda x, ids, weights: fused_moe.fused_experts(
        x, gate_up.data, down.data, weights, ids, **options
    )


def contenders(copies: Sequence[om.Experts]) -> list[Contender]:
    if not copies[0].down.data.is_cuda:
        importlib.import_module("vllm._custom_ops")  # Loads the kernels that this CPU can run.
        return [packed_cpu.contender("vllm", torch.ops._C, copies)]
    package = f"vllm.{_FOLDER.replace('/', '.')}"
    try:
        modules = [importlib.import_module(f"{package}.{name}") for name in ("fused_moe", "config")]
    except Exception:  # Beside another PyTorch than its own, it fails in many ways.
        return [triton_gemms.contender("vllm", Engine(_invoke, _tuned, _default), copies)]
    return [whole_layer("vllm", [_layer(modules[0], modules[1], copy) for copy in copies])]
