"""SGLang's own MoE layer calling octomoe through the plugin, and the adapters with its types."""

import contextlib
import inspect
import os
import subprocess
import sys
import weakref

import pytest
import torch
from sglang.srt.layers import moe
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.runtime_context import get_exec, get_lora

import octomoe as om
from adapters import engine_case, gpt_oss, tensors
from cases import assert_right, row_errors
from octomoe.compat import sglang as ours
from octomoe.integrations.sglang import runner
from sglang_setup import (  # noqa: F401
    DEVICE,
    Batch,
    as_rank,
    assert_layer,
    engine,
    loaded,
    new_layer,
    runner_backend,
    seeded_and_logged,
)
from stored import ALL_KINDS, random_experts


def test_17_the_routed_scale_applies_once():
    """On a GPU SGLang's models leave it to the layer, and on a CPU they apply it themselves."""
    experts = random_experts("fp8 block")
    layer = loaded("fp8 block", experts, routed_scaling_factor=2.5)
    assert_layer(layer, experts, scale=2.5 if DEVICE == "cuda" else 1.0)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, "gelu"),
        ({"swiglu_limit": 0.5}, om.Activation("silu", limit=0.5)),
        (
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False},
            gpt_oss(limit=1),
        ),
        (
            {"activation": "situ", "gemm1_alpha": 0.7, "gemm1_clamp_limit": 1.5},
            om.Activation("situ", gate_cap=0.7, up_cap=1.5),
        ),
        ({"activation": "situ"}, om.Activation("situ", gate_cap=4.0)),
        (
            {"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 0.7},
            om.Activation("relu2", gate_cap=0.7),
        ),
    ],
)
def test_activations(options, activation):
    layout = "gate_up" if options.get("is_gated", True) else "ungated"
    experts = random_experts("bf16", activation=activation, layout=layout)
    assert_layer(loaded("bf16", experts, **options), experts)


def test_weights_on_the_input():
    experts = random_experts("bf16")
    layer = loaded("bf16", experts, apply_router_weight_on_input=True)
    assert_layer(layer, experts, weight_on="gate_up")


def test_no_combine_gives_unweighted_slots():
    experts = random_experts("bf16")
    layer, batch = loaded("bf16", experts, no_combine=True, inplace=False), Batch(experts)
    result = batch.run(layer)
    batch.weights.fill_(1)
    assert batch.errors(result, experts, combine=False).max() < 0.01


def test_quantised_input_is_read_in_place_of_the_uninitialised_one():
    """SGLang pads its rows to a multiple of four, and stores its scales by column."""
    experts = random_experts("fp8 block")
    layer, batch = loaded("fp8 block", experts), Batch(experts)
    padded = om.quantize(torch.cat([batch.x, batch.x[:1]])[None], block=(1, 128))
    quantized = padded.data[0], padded.scale[0].T.contiguous().T
    result = layer(torch.full_like(batch.x, torch.nan), batch.chosen, pre_quant_input=quantized)
    batch.x = padded.dequantize()[0, :7]
    assert result.dtype == torch.bfloat16
    assert batch.errors(result, experts).max() < 0.01


def test_the_input_stays_whole_for_the_shared_expert():
    experts = random_experts("bf16")
    layer, batch = loaded("bf16", experts, inplace=True), Batch(experts)
    before = batch.x.clone()
    batch.run(layer)
    assert torch.equal(batch.x, before)
    assert not layer.moe_runner_config.inplace


def test_the_result_alone_is_allocated_as_symmetric_memory(monkeypatch):
    made = []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            made.append(function(*args, **kwargs or {}))
            return made[-1]

    monkeypatch.setattr(runner, "use_symmetric_memory", lambda *_, **__: Recording())
    experts = random_experts("bf16")
    result = Batch(experts).run(loaded("bf16", experts))
    assert [tensor.data_ptr() for tensor in made] == [result.data_ptr()]


def test_expert_parallel_ranks_add_up_and_plan_for_all_the_experts():
    experts = random_experts("fp8 block", experts=8)
    batch, total = Batch(experts), 0
    for rank in range(2):
        with as_rank(rank, ep=2):
            layer = loaded("fp8 block", experts)
        total += batch.run(layer).float()
        described = layer.octomoe.experts()
        assert (described.first_expert, described.num_experts) == (4 * rank, 8)
        assert layer.dispatcher.dispatch(batch.x, batch.chosen).topk_output.topk_ids is batch.ids
    assert batch.errors(total, experts).max() < 0.01


def test_every_expert_parallel_rank_holds_a_fused_shared_expert(monkeypatch):
    monkeypatch.setattr(moe.token_dispatcher.standard, "get_device", lambda: DEVICE)
    experts = random_experts("bf16", experts=5)
    batch = Batch(experts)
    batch.ids[:, 1] = 4
    for rank in range(2):
        with as_rank(rank, ep=2):
            layer = loaded("bf16", experts, num_fused_shared_experts=1)
        result = batch.run(layer)
        ids = torch.where((batch.ids // 2 == rank) | (batch.ids == 4), batch.ids, -1)
        expected = om.reference(experts, batch.x.cpu(), ids.cpu(), batch.weights.cpu())
        assert row_errors(result, expected).max() < 0.01
        assert layer.octomoe.experts().num_experts == 5


def test_the_description_is_kept_until_a_parameter_is_replaced():
    first, second = random_experts("mxfp4"), random_experts("mxfp4")
    layer, other = loaded("mxfp4", first), loaded("mxfp4", second)
    described = layer.octomoe.experts()
    assert_layer(layer, first)
    assert layer.octomoe.experts() is described
    layer.w2_weight, layer.w2_weight_scale.data = other.w2_weight, other.w2_weight_scale.data
    assert_layer(layer, om.Experts(first.gate_up, second.down))


def test_offloaded_weights_are_not_kept():
    experts = random_experts("bf16")
    with get_exec().offload.override(cpu_offload_gb=1):
        layer = loaded("bf16", experts)
    batch, visitor = Batch(experts), layer.w2_weight.clone()
    result = torch.func.functional_call(layer, {"w2_weight": visitor}, (batch.x, batch.chosen))
    storage = weakref.ref(visitor.untyped_storage())
    del visitor
    assert storage() is None
    assert batch.errors(result, experts).max() < 0.01


def test_torch_compile_traces_the_layer():
    experts = random_experts("fp8 block")
    layer, batch = loaded("fp8 block", experts), Batch(experts)
    compiled = torch.compile(layer.forward_impl, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(batch.x, batch.chosen), batch.run(layer))


@pytest.mark.parametrize(
    ("kind", "options", "setting", "reason"),
    [
        ("mxfp4", {"activation": "situ", "gemm1_beta": 1.0}, contextlib.nullcontext, "gemm1_beta"),
        ("bf16", {}, lambda: get_lora().override(enable_lora=True), "LoRA is enabled"),
        (
            "bf16",
            {},
            lambda: get_exec().deterministic.override(enable_deterministic_inference=True),
            "deterministic inference",
        ),
        (
            "mxfp4",
            {},
            lambda: runner_backend("marlin", explicit=True),
            "--moe-runner-backend is marlin",
        ),
        (
            ALL_KINDS["modelopt nvfp4"].config | {"group_size": 32},
            {},
            contextlib.nullcontext,
            "NVFP4's groups have 32 columns, not 16",
        ),
        (
            ALL_KINDS["gptq"].config | {"desc_act": True},
            {},
            contextlib.nullcontext,
            "the weights' columns are grouped in activation order",
        ),
        ("gptq", {"with_bias": True}, contextlib.nullcontext, "SGLang loads no biases"),
    ],
)
def test_layers_that_are_left_say_why_in_one_line(caplog, kind, options, setting, reason):
    with setting():
        layers = [new_layer(kind, random_experts("bf16"), **options) for _ in range(3)]
    (line,) = (line for line in caplog.messages if line.startswith("octomoe"))
    assert f"leaves layers.0.experts and the layers like it to the engine: {reason}" in line
    assert not any("apply" in vars(layer.quant_method) for layer in layers)


@pytest.mark.skipif(DEVICE == "cpu", reason="Only a GPU has kernels that are slow for some layers.")
def test_a_layer_without_a_fast_kernel_is_left_as_sglang_builds_it(caplog):
    layer = new_layer("bf16", random_experts("bf16"), params_dtype=torch.float32)
    assert "to the engine: tensor cores keep too few bits for FP32 weights" in caplog.text
    assert layer.moe_runner_config.inplace
    assert "apply" not in vars(layer.quant_method)


def test_it_is_inert_until_switched_on():
    script = (
        "from sglang.srt.plugins import HookRegistry, load_plugins; import sys; load_plugins();"
        "assert 'octomoe.integrations.sglang' in sys.modules; assert not HookRegistry._hooks"
    )
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"OCTOMOE_SGLANG": ""}, check=True
    )
    assert hasattr(FusedMoE.__init__, "__wrapped__")


@pytest.mark.parametrize("name", ["fused_experts", "fused_moe", "fused_experts_impl"])
def test_our_arguments_come_in_its_order(name):
    theirs, own = (
        list(inspect.signature(getattr(module, name)).parameters) for module in (fused_moe, ours)
    )
    assert own[: len(theirs)] == theirs


def test_the_adapter_takes_its_own_config():
    """With which no_combine gives unweighted slots."""
    case, given = engine_case(DEVICE)
    x, w1, w2, weights, ids = tensors(case)
    config = moe.MoeRunnerConfig(inplace=False, no_combine=True)
    result = ours.fused_experts(x, w1, w2, StandardTopKOutput(weights, ids, None), config, **given)
    case.options["combine"] = False
    weights.fill_(1)
    assert_right(case, result)
