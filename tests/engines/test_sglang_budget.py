"""SGLang's layer under `OCTOMOE_GPU_BYTES`. On the CPU, the "GPU's" experts are there too."""

import contextlib
import pkgutil
import types

import pytest
import torch
from sglang.srt.layers.moe.topk import BypassedTopKOutput, TopKConfig
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins.hook_registry import HookRegistry

import octomoe as om
import test_sglang_models
from octomoe._subset import held_ids
from octomoe.hybrid import policy
from octomoe.integrations import _budget
from octomoe.integrations.sglang import offload
from sglang_models import MODELS
from sglang_setup import (  # noqa: F401
    DEVICE,
    Batch,
    as_rank,
    assert_layer,
    captured,
    engine,
    load,
    new_layer,
    runner_backend,
    seeded_and_logged,
)
from stored import random_experts, tensors_of
from test_sglang_weights import _own_kinds, every_format  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def _hooks(engine):  # noqa: F811
    offload.install()
    HookRegistry.apply_hooks()


@pytest.fixture
def under_budget(monkeypatch):
    """Makes a layer with room for that share of its experts, and loads it as SGLang does."""

    def make(kind, experts, share=0.4, **options):
        monkeypatch.setattr(_budget, "_offloads", type(_budget._offloads)())
        size = int(share * sum(tensor.nbytes for *_, tensor in tensors_of(kind, experts)))
        monkeypatch.setenv(_budget.GPU_BYTES, str(size))
        layer = new_layer(kind, experts, **options)
        _budget.settle(offload.logger)
        load(layer, kind, experts)
        DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
        return layer

    return make


def engine_step():
    """The runner gets no further than its first check."""
    runner = types.SimpleNamespace(model=types.SimpleNamespace(_weights_invalid_error="stop"))
    with pytest.raises(RuntimeError, match="stop"):
        ModelRunner.forward(runner, None)


@every_format
def test_a_format_stays_on_the_host_and_a_graph_sees_swaps_and_a_reload(
    under_budget, kind, options
):
    first, second = random_experts(kind), random_experts(kind)
    layer, batch, count = under_budget(kind, first, **options), Batch(first), len(first.down.data)
    assert all(parameter.is_cpu for parameter in layer.parameters())
    on_gpu = layer.octomoe.experts().gpu_experts
    assert on_gpu.down.data.device.type == DEVICE
    assert 0 < len(on_gpu.down.data) < count / 2
    assert_layer(layer, first)
    replay = captured(lambda: batch.run(layer))

    engine_step()
    many = Batch(first, policy.ROUND_TOKENS)
    many.ids[:, 0] = count - 1
    many.run(layer)
    for _ in range(policy.ROUND_STEPS):
        engine_step()
    assert count - 1 in held_ids(on_gpu)
    assert batch.errors(replay(), first).max() < 0.01

    DefaultModelLoader.restore_weights_before_loading(layer, torch.device(DEVICE))
    load(layer, kind, second)
    DefaultModelLoader.postprocess_weights(layer, torch.device(DEVICE))
    assert batch.errors(replay(), second).max() < 0.01


def test_a_graph_sees_an_update_from_tensors(under_budget):
    first, second = random_experts("fp8 block"), random_experts("fp8 block")
    layer, batch = under_budget("fp8 block", first), Batch(first)
    replay = captured(lambda: batch.run(layer))
    layer.load_weights = lambda _: load(layer, "fp8 block", second)
    updater = types.SimpleNamespace(
        get_model=lambda: layer, device=DEVICE, custom_weight_loaders={}
    )
    updater.weight_scope = contextlib.nullcontext
    update = pkgutil.resolve_name(offload._UPDATER).update_weights_from_tensor
    assert update(updater, [])[0]
    engine_step()
    assert batch.errors(replay(), second).max() < 0.01


@pytest.mark.parametrize("kind", ["online fp8", "online mxfp8"])
def test_online_quantisation_runs_on_the_host(under_budget, kind):
    experts = random_experts(kind)
    layer, batch = under_budget(kind, experts, 0.2), Batch(experts)
    assert (layer.w2_weight.dtype, layer.w2_weight.is_cpu) == (torch.float8_e4m3fn, True)
    # FP8 rounds each of the three matrices by about 2.7%.
    assert batch.errors(batch.run(layer), experts).mean() < 0.06


@pytest.mark.parametrize("split", ["tp", "ep"])
def test_shards_add_up(under_budget, split):
    experts, results = random_experts("fp8 block"), []
    batch = Batch(experts)
    for rank in range(2):
        with as_rank(rank, **{split: 2}):
            layer = under_budget("fp8 block", experts, 0.2)
        assert isinstance(layer.octomoe.experts(), om.Hybrid)
        results.append(batch.run(layer).float())
    assert batch.errors(sum(results), experts).max() < 0.01


@pytest.mark.parametrize(("share", "kind"), [(0, om.Hybrid), (0.4, om.Hybrid), (2, om.Experts)])
def test_it_routes_from_logits_however_many_fit(under_budget, share, kind):
    experts = random_experts("bf16")
    layer, batch = under_budget("bf16", experts, share), Batch(experts)
    assert isinstance(layer.octomoe.experts(), kind)
    batch.ids, batch.weights = om.Router(2)(batch.logits)
    chosen = BypassedTopKOutput(batch.x, batch.logits, TopKConfig(2))
    assert batch.errors(layer(batch.x, chosen), experts).max() < 0.01


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_and_its_block_is_right(caplog, monkeypatch, tmp_path, name):
    monkeypatch.setattr(_budget, "_offloads", type(_budget._offloads)())
    monkeypatch.setenv(_budget.GPU_BYTES, "1200K")
    test_sglang_models.test_a_models_block(caplog, monkeypatch, tmp_path, name)
    assert "of experts on the host" in caplog.text


def test_a_layer_that_is_left_is_built_on_the_device(monkeypatch):
    monkeypatch.setenv(_budget.GPU_BYTES, "0")
    with runner_backend("deep_gemm", explicit=True):
        layer = new_layer("bf16", random_experts("bf16"))
    assert not hasattr(layer, "octomoe")
    assert layer.w2_weight.device.type == DEVICE


def test_every_hook_has_its_target_and_prompts_are_not_captured():
    assert set(HookRegistry._hooks) <= HookRegistry._patched
    assert CudaGraphConfig().prefill.backend == "disabled"
