"""vLLM's own MoE layer calling octomoe: routing, padding, memory, and which layers we take."""

import vllm_setup  # isort: skip (it must come before vLLM)

import contextlib
import importlib.util
import inspect
import re

import pytest
import torch
from vllm.config import KernelConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode
from vllm.v1.worker.workspace import current_workspace_manager

import octomoe as om
from cases import overall_error, row_errors
from models import make_model
from stored import random_experts
from vllm_layers import (
    DEVICE,
    assert_layer,
    assert_result,
    forward,
    inputs_for,
    loaded_layer,
    needs_gpu,
    new_layer,
)

pytest_plugins = ["vllm_layers"]
pytestmark = pytest.mark.usefixtures("config")

BIAS = torch.linspace(-0.2, 0.2, 8)
_GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
_BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS.to(DEVICE)}
RULES = {
    "softmax": ({}, om.Router(2)),
    "not renormalised": ({"renormalize": False}, om.Router(2, renormalize=False)),
    "groups": (_GROUPS, om.Router(2, groups=4, top_groups=2, group_score="max")),
    "a bias": (_BIASED, om.Router(2, score="sigmoid", bias=BIAS)),
    "both": (_GROUPS | _BIASED, om.Router(2, score="sigmoid", bias=BIAS, groups=4, top_groups=2)),
}


def first_two(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.softmax(1).topk(topk)
    return weights / weights.sum(1, keepdim=True), ids.int()


#: Routing inside our call, and routing by vLLM with octomoe as its modular kernel.
both_ways = pytest.mark.parametrize(
    "routing", [{}, {"custom_routing_function": first_two}], ids=["fused", "modular"]
)


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_that_we_have_is_applied_inside_our_call(config, rule):
    experts, (options, router) = random_experts("fp8 block", 8), RULES[rule]
    layer = loaded_layer("fp8 block", experts, **options)
    assert layer.routed_experts.quant_method.is_monolithic
    assert_layer(layer, config, experts, router)

    x, logits = (tensor.to(DEVICE) for tensor in inputs_for(experts))
    weights, ids = layer.router.select_experts(x, logits)
    own = om.reference(experts, x.cpu(), ids.int().cpu(), weights.cpu())
    assert row_errors(forward(layer, config, x, logits), own).max() < 0.01


def test_another_rule_is_applied_by_vllm(config):
    experts = random_experts("fp8 block")
    layer = loaded_layer("fp8 block", experts, custom_routing_function=first_two)
    assert not layer.routed_experts.quant_method.is_monolithic
    assert_layer(layer, config, experts)


@pytest.mark.parametrize("mode", RoutedScaleMode)
def test_17_the_routed_scale_applies_once(config, mode):
    experts = random_experts("fp8 block", 8)
    scale = {"routed_scaling_factor": 2.5, "routed_scale_mode": mode}
    layer = loaded_layer("fp8 block", experts, **_GROUPS, **_BIASED, **scale)
    router = om.Router(2, score="sigmoid", bias=BIAS, groups=4, top_groups=2, scale=2.5)
    assert_layer(layer, config, experts, router)


def test_a_new_routing_bias_takes_effect(config):
    experts, bias = random_experts("fp8 block", 8), BIAS.to(DEVICE, copy=True)
    layer = loaded_layer("fp8 block", experts, scoring_func="sigmoid", e_score_correction_bias=bias)
    forward(layer, config, *inputs_for(experts))
    bias.mul_(-5)
    assert_layer(layer, config, experts, om.Router(2, score="sigmoid", bias=-5 * BIAS))


@both_ways
def test_a_limit_and_weights_on_the_input(config, routing):
    experts = random_experts("bf16", activation=om.Activation("silu", limit=0.5))
    options = {"swiglu_limit": 0.5, "renormalize": False, "apply_router_weight_on_input": True}
    layer = loaded_layer("bf16", experts, 1, **options, **routing)
    assert_layer(layer, config, experts, om.Router(1, renormalize=bool(routing)), weight_on="input")


def test_padding_rows_reach_no_expert(config):
    experts = random_experts("fp8 block")
    layer, (x, logits) = loaded_layer("fp8 block", experts), inputs_for(experts)
    x[4:], logits[4:] = torch.nan, torch.nan
    result = forward(layer, config, x, logits, is_padding=torch.arange(7, device=DEVICE) >= 4)
    assert_result(result[:4], experts, x[:4], logits[:4])
    assert not result[4:].any()


@both_ways
def test_the_experts_are_described_once(config, routing):
    experts = random_experts("fp8 block")
    layer = loaded_layer("fp8 block", experts, **routing)
    routed = layer.routed_experts
    first = routed.quant_method.experts(routed)
    assert_layer(layer, config, experts)
    assert routed.quant_method.experts(routed) is first

    routed.w2_weight.data = torch.zeros_like(routed.w2_weight)
    assert not forward(layer, config, *inputs_for(experts)).any()


@needs_gpu
@both_ways
def test_the_workspace_is_the_engines_and_whole_at_the_first_call(config, routing):
    experts = random_experts("fp8 block")
    layer = loaded_layer("fp8 block", experts, **routing)
    assert_layer(layer, config, experts)
    current_workspace_manager().lock()  # From here on, asking for more is an error.
    x, logits = (tensor.cuda() for tensor in inputs_for(experts, layer.moe_config.max_num_tokens))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    forward(layer, config, x, logits)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * x.nbytes


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_a_gate_inside_the_layer(config, tokens):
    experts = random_experts("bf16", 8)
    with torch.device(DEVICE):
        gate = GateLinear(256, 8, params_dtype=torch.bfloat16, out_dtype=torch.float32)
    gate.weight.data.normal_(std=1 / 16)
    layer, (x, _) = loaded_layer("bf16", experts, gate=gate), inputs_for(experts, tokens)
    logits = x.float() @ gate.weight.cpu().float().T
    assert_result(forward(layer, config, x, x), experts, x, logits)


class OwnExperts(RoutedExperts):
    pass


def test_the_log_has_a_line_for_each_outcome(log):
    experts = random_experts("bf16")
    for index in range(6):
        kind = OwnExperts if index % 2 else RoutedExperts
        layer = new_layer("bf16", experts, routed_experts_cls=kind, prefix=f"{index}.experts")
    assert type(layer.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"
    assert list(dict.fromkeys(r.message for r in log.records if r.name == "vllm.octomoe")) == [
        "octomoe takes 0.experts and the layers like it: unquantised weights.",
        "octomoe leaves 1.experts and the layers like it to the engine: "
        "OwnExperts is the model's own class.",
    ]


@both_ways
@pytest.mark.parametrize(("linear_beta", "up_cap"), [(1.5, 1.5), (None, None), (0.0, None)])
def test_situ(config, routing, linear_beta, up_cap):
    experts = random_experts("mxfp4", activation=om.Activation("situ", gate_cap=0.7, up_cap=up_cap))
    caps = {"activation_situ_beta": 0.7, "activation_situ_linear_beta": linear_beta}
    layer = loaded_layer("mxfp4", experts, activation="situ", **caps, **routing)
    assert_layer(layer, config, experts)


def test_an_activation_that_we_lack_is_left(log):
    with contextlib.suppress(NotImplementedError, ValueError):  # vLLM may lack it on this CPU too.
        new_layer("bf16", random_experts("bf16"), activation="gelu", swiglu_limit=4.0)
    assert re.search("to the engine: gemm1_clamp_limit is 4.0.* belongs to SwiGLU", log.text)


@vllm_setup.needs_its_kernels
def test_our_error_is_within_5_percent_of_its_own_kernels(config):
    experts = random_experts("bf16")
    x, logits = inputs_for(experts, 100)
    expected = om.reference(experts, x, *om.Router(2)(logits))
    errors = []
    for kind in (RoutedExperts, OwnExperts):
        layer = loaded_layer(
            "bf16", experts, routed_experts_cls=kind, prefix=f"{kind.__name__}.experts"
        )
        errors.append(overall_error(forward(layer, config, x, logits), expected))
    assert errors[0] <= 1.05 * errors[1] < 0.01


@pytest.mark.parametrize(
    ("variable", "flag", "chosen"),
    [
        ("1", "auto", "octomoe"),
        ("", "octomoe", "octomoe"),
        ("", "auto", "auto"),
        pytest.param("1", "triton", "triton", marks=needs_gpu),
    ],
)
def test_the_flag_or_the_variable_sets_the_back_end(monkeypatch, variable, flag, chosen):
    monkeypatch.setenv("OCTOMOE_VLLM", variable)
    config = VllmConfig(kernel_config=KernelConfig(moe_backend=flag))
    assert config.kernel_config.moe_backend == chosen
    with set_current_vllm_config(config):
        method = new_layer("bf16", random_experts("bf16")).routed_experts.quant_method
    assert (type(method).__name__ == "OctomoeMethod") == (chosen == "octomoe")


def test_the_weight_cache_tells_our_layout_from_vllms(monkeypatch, tmp_path):
    make_model("qwen3_moe").save_pretrained(tmp_path)
    older = "vllm.model_executor.model_loader.weight_cache"
    home = "vllm.preload" if importlib.util.find_spec("vllm.preload") else older
    make = importlib.import_module(f"{home}.protocol").WeightCacheKey.from_model_config

    def key(variable):
        monkeypatch.setenv("OCTOMOE_VLLM", variable)
        config = VllmConfig()
        parts = [name for name in inspect.signature(make).parameters if name.endswith("_config")]
        given = {name: getattr(config, name) for name in parts}
        return make(**given | {"model_config": model}, tp_size=1, tp_rank=0)

    model = ModelConfig(str(tmp_path), skip_tokenizer_init=True)
    assert key("1").mismatched_fields(key("")) == ["moe_backend"]
