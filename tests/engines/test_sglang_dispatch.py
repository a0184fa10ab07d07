"""The other forms in which SGLang hands over a batch: router logits, and DeepEP's two layouts."""

import pytest
import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.topk import BypassedTopKOutput, TopKConfig
from sglang.srt.layers.moe.utils import DeepEPMode, MoeA2ABackend
from sglang.srt.runtime_context import get_exec, get_flags

import octomoe as om
from cases import row_errors
from sglang_setup import (  # noqa: F401
    DEVICE,
    Batch,
    as_rank,
    captured,
    engine,
    loaded,
    seeded_and_logged,
)
from stored import random_experts

_GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
_SCALED = {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": True}


def bypassed(batch, top_k=2, *, biased=False, live=None, **rule):
    bias = torch.randn(batch.logits.shape[1], device=DEVICE) / 4 if biased else None
    config = TopKConfig(top_k, correction_bias=bias, torch_native=DEVICE == "cpu", **rule)
    return BypassedTopKOutput(batch.x, batch.logits, config, live)


def forbid_sglangs_routing(monkeypatch):
    monkeypatch.delattr(BypassedTopKOutput, "to_standard")


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"renormalize": False},
        {"scoring_func": "sigmoid", "biased": True, **_SCALED},
        {"scoring_func": "sqrtsoftplus", "biased": True},
        {**_GROUPS},
        {"scoring_func": "sigmoid", "biased": True, **_GROUPS, **_SCALED},
    ],
    ids=str,
)
def test_routing_inside_the_call_chooses_as_sglang_does(monkeypatch, rule):
    experts = random_experts("bf16", experts=16)
    layer, batch = loaded("bf16", experts, top_k=3), Batch(experts)
    logits = bypassed(batch, 3, **rule)
    with torch.compiler.set_stance("force_eager"):
        batch.weights, batch.ids, _ = logits.to_standard()
    forbid_sglangs_routing(monkeypatch)
    result = layer(batch.x, logits)
    assert batch.errors(result, experts).max() < 0.01
    assert torch.equal(captured(lambda: layer(batch.x, logits))(), result)


def test_routing_inside_skips_padding_on_expert_parallel_ranks_and_traces(monkeypatch):
    forbid_sglangs_routing(monkeypatch)
    experts = random_experts("bf16", experts=8)
    batch, total = Batch(experts), 0
    logits = bypassed(batch, live=torch.tensor([3], dtype=torch.int32, device=DEVICE))
    for rank in range(2):
        with as_rank(rank, ep=2):
            layer = loaded("bf16", experts)
        result = layer(batch.x, logits)
        total += result.float()
    assert batch.errors(total, experts)[:3].max() < 0.01
    assert not total[3:].any()
    compiled = torch.compile(layer.forward_impl, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(batch.x, logits), result)


def test_sglang_routes_by_a_rule_of_the_models_own():
    experts = random_experts("bf16", experts=8)
    batch, total = Batch(experts), 0
    logits = bypassed(batch, custom_routing_function=lambda **_: (batch.weights, batch.ids))
    for rank in range(2):
        with as_rank(rank, ep=2):
            layer = loaded("bf16", experts)
        total += layer(batch.x, logits).float()
    assert batch.errors(total, experts).max() < 0.01


def test_sglang_routes_while_it_records_the_choices():
    with get_exec().features.override(enable_return_routed_experts=True):
        layer = loaded("bf16", random_experts("bf16"))
    assert layer.octomoe.router(TopKConfig(2)) is None


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    """Builds SGLang's DeepEP layer and dispatcher, which need its packages only when they send."""
    monkeypatch.setattr(deepep, "use_deepep", True)
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
    monkeypatch.setattr("sglang.srt.layers.moe.fused_moe_triton.layer._get_deepep_comm_group", id)
    flags = get_flags().moe.override(a2a_backend=MoeA2ABackend.DEEPEP, deepep_mode=DeepEPMode.AUTO)

    def build(kind, experts):
        with flags, as_rank(1, ep=2):
            return loaded(kind, experts, type=DeepEPMoE, routed_scaling_factor=2.5)

    return build


def as_sent(layer, x):
    """`x` and its scales as the layer asked DeepEP for them, and the values they stand for."""
    (dispatcher,) = layer.dispatcher._inners
    is_fp8 = dispatcher._normal_dispatcher.use_fp8
    assert is_fp8 == dispatcher._low_latency_dispatcher.use_fp8
    assert is_fp8 == (layer.w2_weight.dtype == torch.float8_e4m3fn)
    if not is_fp8:
        return x, None, x
    sent = om.quantize(x, block=(1, 128))
    return sent.data, sent.scale.mT.contiguous().mT, sent.dequantize()


def assert_close(layer, size, result, expected):
    errors = row_errors(result, expected)
    is_a8 = layer.octomoe.experts().explain(*size).precision == "a8"
    assert errors.mean() < 0.05 if is_a8 else errors.max() < 0.01


@pytest.mark.parametrize("kind", ["bf16", "fp8 block", "mxfp4"])
def test_deepep_normal(second_of_two_ranks, kind):
    """Its ids are local, and the model applies the routed scale."""
    experts = random_experts(kind, experts=8)
    layer, batch = second_of_two_ranks(kind, experts), Batch(experts, 40)
    x, scale, values = (part if part is None else part[0] for part in as_sent(layer, batch.x[None]))
    local = torch.where(batch.ids >= 4, batch.ids - 4, -1).long()
    counts = [int((local == expert).sum()) for expert in range(4)]
    given = deepep.DeepEPNormalDispatchOutput(x, scale, local, batch.weights, counts)
    result = layer.run_moe_core(given)
    assert result.format.value == "deepep_normal"
    ids = torch.where(local < 0, -1, local + 4)
    expected = om.reference(experts, values.cpu(), ids.cpu(), batch.weights.cpu())
    assert_close(layer, (40, 2), result.hidden_states, expected)


@pytest.mark.parametrize("kind", ["bf16", "fp8 block", "mxfp4"])
def test_deepep_low_latency(second_of_two_ranks, kind):
    experts, counts = random_experts(kind, experts=8), [5, 0, 16, 1]
    layer, batch = second_of_two_ranks(kind, experts), Batch(experts)
    x, scale, values = as_sent(layer, torch.randn(4, 16, 256, device=DEVICE).bfloat16())
    masked = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    given = deepep.DeepEPLLDispatchOutput(x, scale, batch.ids, batch.weights, masked, 4)
    result = layer.run_moe_core(given)
    assert result.format.value == "deepep_ll"
    assert result.topk_ids is batch.ids
    assert result.topk_weights is batch.weights

    live = torch.arange(16) < masked.cpu()[:, None]
    ids = live.nonzero()[:, :1] + 4
    expected = om.reference(experts, values.cpu()[live], ids, torch.ones(len(ids), 1))
    for rows in (result.hidden_states, captured(lambda: layer.run_moe_core(given)[0])()):
        assert_close(layer, (64, 1), rows.cpu()[live], expected)
