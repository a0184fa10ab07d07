"""Checkpoints' tensors going through vLLM's loaders into a layer that octomoe runs."""

import vllm_setup  # noqa: F401  # isort: skip (it must come before vLLM)

import dataclasses
from unittest import mock

import pytest
import torch
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.model_loader import reload

import octomoe as om
from cases import Case, assert_right, overall_error, row_errors
from stored import ALL_KINDS, KINDS, assert_as_stored, assert_nvfp4, random_experts
from vllm_layers import (
    DEVICE,
    assert_layer,
    assert_result,
    captured,
    forward,
    inputs_for,
    load,
    loaded_layer,
    named_tensors,
    needs_gpu,
    new_layer,
)

pytest_plugins = ["vllm_layers"]
pytestmark = pytest.mark.usefixtures("config")
RELOADED = ["fp8 block", "fp8 tensor", "mxfp4", "compressed int4 with zero points", "awq", "gptq"]
NVFP4 = ["modelopt nvfp4", "compressed nvfp4"]


def bytes_of(tensors):
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return sum(storages.values())


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_format_runs_from_one_copy(config, log, kind):
    experts = random_experts(kind)
    layer = loaded_layer(kind, experts)
    assert "octomoe takes layers.0.experts" in log.text
    assert_layer(layer, config, experts)

    routed = layer.routed_experts
    held, ours = list(routed.parameters()), routed.quant_method.experts(routed)
    assert ours.precision == ("fast" if ALL_KINDS[kind].is_fast else "auto")
    matrices = [*ours.gate_up, ours.down] if isinstance(ours.gate_up, tuple) else [ours.gate_up]
    assert bytes_of(held + [matrix.data for matrix in (*matrices, ours.down)]) == bytes_of(held)
    assert bytes_of(held) < 1.02 * sum(tensor.nbytes for _, tensor in named_tensors(kind, experts))


@pytest.mark.parametrize("kind", KINDS)
def test_codes_stay_as_they_were_stored(kind):
    experts = random_experts(kind)
    assert_as_stored(loaded_layer(kind, experts).routed_experts, experts)


@pytest.mark.parametrize("kind", NVFP4)
def test_nvfp4_keeps_every_value_and_both_global_scales(kind):
    experts = random_experts(kind)
    routed = loaded_layer(kind, experts).routed_experts
    assert_nvfp4(routed.quant_method.experts(routed), experts)


def test_gates_and_ups_scales_in_one_stack_as_llama_4_loads_them():
    experts = random_experts("modelopt nvfp4")
    routed = loaded_layer("modelopt nvfp4", experts).routed_experts
    scales = routed.w13_weight_scale
    stacked = scales.data.clone()
    scales.data.zero_()
    scales.weight_loader(scales, stacked, "experts.w13_weight_scale", shard_id="w1", expert_id=0)
    assert_nvfp4(routed.quant_method.experts(routed), experts)


@pytest.mark.parametrize("kind", NVFP4)
def test_nvfp4_without_a_gate(config, monkeypatch, kind):
    if DEVICE == "cpu":  # vLLM has such layers only on GPUs.
        gpu = mock.Mock(wraps=moe_config.current_platform, is_cuda_alike=lambda: True)
        monkeypatch.setattr(moe_config, "current_platform", gpu)
    experts = random_experts(kind, layout="ungated", activation="relu2")
    names = ("gate_proj", "down_proj", None)
    layer = loaded_layer(kind, experts, activation="relu2_no_mul", ckpt_names=names)
    assert_layer(layer, config, experts)


@needs_gpu
@pytest.mark.parametrize("scheme", ["fp8_per_tensor", "fp8_per_block", "fp8_per_channel"])
def test_weights_that_vllm_quantises_as_it_loads(config, log, scheme):
    """Two FP8 matrices in a row leave 4.6%."""
    config.model_config = type("Model", (), {"dtype": torch.bfloat16, "is_moe": True})
    experts = random_experts("bf16")
    online = OnlineQuantizationConfig(resolve_quantization_config(scheme, None))
    layer = new_layer("bf16", experts, quant_config=online)
    with torch.device(DEVICE):
        routed = load(layer.routed_experts, "bf16", experts)
    assert "fp8 weights" in log.text
    assert routed.w13_weight.dtype == torch.float8_e4m3fn
    x, logits = inputs_for(experts)
    expected = om.reference(experts, x, *om.Router(2)(logits))
    assert 0.02 < overall_error(forward(layer, config, x, logits), expected) < 0.06


def replay_of(layer, config, x, logits):
    if DEVICE == "cuda":
        return captured(layer, config, x, logits)
    forward(layer, config, x, logits)
    return lambda: forward(layer, config, x, logits)


@pytest.mark.parametrize("kind", RELOADED + NVFP4)
@pytest.mark.parametrize("by_layer", [False, True], ids=["copy", "layerwise"])
def test_graphs_see_a_reload(config, kind, by_layer):
    old, new = random_experts(kind), random_experts(kind)
    layer, (x, logits) = new_layer(kind, old), inputs_for(old)
    reload.record_metadata_for_reloading(layer)
    routed = load(layer.routed_experts, kind, old)
    replay = replay_of(layer, config, x, logits)
    addresses = [tensor.data_ptr() for tensor in routed.parameters()]
    tensors = named_tensors(kind, new)
    with torch.device(DEVICE):
        if by_layer:
            reload.initialize_layerwise_reload(layer)
        list(routed.load_weights(tensors))
        if by_layer:
            reload.finalize_layerwise_processing(layer, None)
    assert [tensor.data_ptr() for tensor in routed.parameters()] == addresses
    assert_result(replay(), new, x, logits)


def shard(whole, rank, ranks):
    """What the factory makes on that rank."""
    moe = whole.moe_config
    parallel = dataclasses.replace(moe.moe_parallel_config, tp_rank=rank, tp_size=ranks)
    moe = dataclasses.replace(
        moe, moe_parallel_config=parallel, intermediate_size_per_partition_unpadded=None
    )
    with torch.device(DEVICE):
        return RoutedExperts(
            whole.layer_name, torch.bfloat16, moe, whole.quant_config, whole.expert_map_manager
        )


@pytest.mark.parametrize(
    ("kind", "hidden", "intermediate"),
    [
        ("fp8 block", 1024, 1536),  # Shards of 192, as Qwen3-235B's: odd ranks start in mid-block.
        ("fp8 with biases", 256, 512),
        ("fp8 block", 256, 1408),
        ("compressed fp8 block", 256, 1536),
        ("compressed fp8 channel", 256, 1536),
        ("fp8 tensor", 256, 1536),
        ("mxfp4", 256, 768),
        ("modelopt nvfp4", 256, 768),
        ("compressed nvfp4", 256, 384),
        ("compressed int4", 256, 768),
        ("compressed int4 with zero points", 256, 1536),
        pytest.param("awq", 256, 1536, marks=needs_gpu),
        ("gptq", 256, 1536),
    ],
)
def test_eight_shards_sum_to_the_whole_layer(kind, hidden, intermediate):
    experts = random_experts(kind, 4, hidden, intermediate)
    whole = new_layer(kind, experts).routed_experts
    inputs = torch.randn(7, hidden).bfloat16(), *om.Router(2)(torch.randn(7, 4))
    x, ids, weights = (tensor.to(DEVICE) for tensor in inputs)
    total = 0
    for rank in range(8):
        part = load(shard(whole, rank, 8), kind, experts)
        case = Case(part.quant_method.experts(part), x, ids, weights)
        assert case.experts.down.shape[2] == intermediate // 8
        assert_right(case, part.forward_modular(x, weights, ids))
        total += case.reference().cpu()
    assert row_errors(total, om.reference(experts, *inputs)).max() < 1e-3


def test_scales_for_another_size_are_refused():
    layer = new_layer("fp8 block", random_experts("fp8 block"))
    with pytest.raises(ValueError, match=r"w2_weight_scale_inv has shape \[2, 3\]"):
        list(layer.load_weights([("0.down_proj.weight_scale_inv", torch.ones(2, 3))]))


def test_a_nan_code_is_refused_at_loading():
    experts = random_experts("fp8 block")
    experts.down.data.view(torch.uint8)[2, 3, 4] = 0x7F
    with pytest.raises(ValueError, match=r"layers\.0\.experts.*NaN"):
        loaded_layer("fp8 block", experts)
