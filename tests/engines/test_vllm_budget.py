"""vLLM's layer under `OCTOMOE_GPU_BYTES`. On the CPU, the "GPU's" experts are there too."""

import vllm_setup  # noqa: F401  # isort: skip (it must come before vLLM)

import types

import pytest
import torch
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.model_loader import reload, utils
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.v1.worker.worker_base import WorkerWrapperBase

import octomoe as om
from cases import overall_error
from octomoe._subset import held_ids
from octomoe.hybrid import policy
from octomoe.integrations import _budget
from octomoe.integrations.vllm import offload
from stored import ALL_KINDS, random_experts
from vllm_layers import (
    DEVICE,
    assert_layer,
    assert_result,
    captured,
    forward,
    inputs_for,
    named_tensors,
    needs_gpu,
    new_layer,
)

pytest_plugins = ["vllm_layers"]
pytestmark = pytest.mark.usefixtures("config")


@pytest.fixture
def under_budget(monkeypatch):
    """Makes a layer with room for that share of its experts, and loads it as vLLM does."""
    monkeypatch.setattr(_budget, "_offloads", type(_budget._offloads)())
    offload.install()

    def make(kind, experts, share=0.4, **options):
        tensors = named_tensors(kind, experts)
        size = int(share * sum(tensor.nbytes for _, tensor in tensors))
        monkeypatch.setenv(_budget.GPU_BYTES, str(size))
        layer = new_layer(kind, experts, **options)
        with torch.device(DEVICE):
            reload.record_metadata_for_reloading(layer)
        _budget.settle(offload.logger)
        list(layer.routed_experts.load_weights(tensors))
        utils.process_weights_after_loading(layer, None, torch.device(DEVICE))
        return layer

    monkeypatch.setattr(utils, "maybe_retie_word_embeddings", lambda *_: None)
    return make


def experts_of(layer):
    return layer.routed_experts.quant_method.experts(layer.routed_experts)


def engine_step():
    worker = types.SimpleNamespace(execute_model=lambda _: None)
    wrapper = types.SimpleNamespace(worker=worker, _apply_mm_cache=lambda _: None)
    WorkerWrapperBase.execute_model(wrapper, None)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_format_stays_on_the_host(config, under_budget, log, kind):
    experts = random_experts(kind)
    layer = under_budget(kind, experts)
    assert "of experts on the host" in log.text
    assert all(parameter.is_cpu for parameter in layer.routed_experts.parameters())
    on_gpu = experts_of(layer).gpu_experts.down.data
    assert on_gpu.device.type == DEVICE
    assert 0 < len(on_gpu) < len(experts.down.data) / 2
    assert_layer(layer, config, experts)


@pytest.mark.parametrize(("share", "kind"), [(0, om.Hybrid), (2, om.Experts)])
def test_none_or_all_may_fit(config, under_budget, share, kind):
    experts = random_experts("fp8 block")
    layer = under_budget("fp8 block", experts, share)
    assert isinstance(experts_of(layer), kind)
    assert_layer(layer, config, experts)


@pytest.mark.parametrize("kind", ["fp8 block", "awq"])
@pytest.mark.parametrize("way", ["copy", "layerwise", "kernel format"])
def test_a_graph_sees_swaps_and_then_a_reload(config, under_budget, kind, way):
    old, new = random_experts(kind), random_experts(kind)
    layer, (x, logits) = under_budget(kind, old), inputs_for(old)
    routed, count = layer.routed_experts, len(old.down.data)
    if DEVICE == "cuda":
        replay = captured(layer, config, x, logits)
    else:
        replay = lambda: forward(layer, config, x, logits)  # noqa: E731
    many, skewed = inputs_for(old, policy.ROUND_TOKENS)
    skewed[:, -1] += 100
    engine_step()
    forward(layer, config, many, skewed)
    for _ in range(policy.ROUND_STEPS):
        engine_step()
    assert count - 1 in held_ids(experts_of(layer).gpu_experts)
    assert_result(replay(), old, x, logits)

    if way == "kernel format":
        other = under_budget(kind, new, prefix="layers.1.experts").routed_experts
        for name, parameter in routed.named_parameters():
            parameter.data.copy_(other.get_parameter(name))
        finalize_model_weights(layer)
    elif way == "layerwise":
        reload.initialize_layerwise_reload(layer)
        list(routed.load_weights(named_tensors(kind, new)))
        reload.finalize_layerwise_reload(layer, None)
    else:
        list(routed.load_weights(named_tensors(kind, new)))
        engine_step()
    assert_result(replay(), new, x, logits)


@needs_gpu
def test_weights_that_vllm_quantises_as_it_loads_end_on_the_host(config, under_budget):
    """Two FP8 matrices in a row leave 4.6%."""
    config.model_config = type("Model", (), {"dtype": torch.bfloat16, "is_moe": True})
    experts = random_experts("bf16")
    online = OnlineQuantizationConfig(resolve_quantization_config("fp8_per_block", None))
    layer, (x, logits) = (
        under_budget("bf16", experts, 0.2, quant_config=online),
        inputs_for(experts),
    )
    weight = layer.routed_experts.w13_weight
    assert (weight.dtype, weight.is_cpu) == (torch.float8_e4m3fn, True)
    expected = om.reference(experts, x, *om.Router(2)(logits))
    assert 0.02 < overall_error(forward(layer, config, x, logits), expected) < 0.06


def test_vllms_own_offloading_is_refused(config, under_budget):
    config.offload_config.uva.cpu_offload_gb = 1
    with pytest.raises(ValueError, match="cannot be used with --cpu-offload-gb"):
        under_budget("bf16", random_experts("bf16"))
