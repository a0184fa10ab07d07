"""om.Rebalancer: placement that follows use."""

import copy
import dataclasses
import io
import re

import pytest
import torch

import models
import octomoe as om
from cases import assert_right
from hybrids import EXPERTS, hybrid_of, resident, whole_case
from models import error_of, make_model
from octomoe.hybrid import policy, use
from octomoe.integrations.transformers import patch
from parts import call_of
from test_hybrid_graphs import captured

TOKENS = policy.ROUND_TOKENS


def a_round(rebalancer):
    return sum(rebalancer.step() for _ in range(policy.ROUND_STEPS))


def use_only(case, ids, call):
    every = case.ids.clone()
    case.ids[:] = case.ids.new_tensor(ids)
    call()
    if case.x.is_cuda:
        torch.cuda.synchronize()
    case.ids.copy_(every)


@pytest.mark.parametrize(
    "options",
    [
        {"bias": True},
        {"format": "int4", "scales": (1, 32), "zero": "packed", "pair": True},
        {"format": "nvfp4", "scales": "halves", "layout": "gate_up"},
    ],
    ids=["fp8", "int4", "nvfp4"],
)
def test_a_graph_stays_right_as_experts_move(device, options):
    limits = torch.linspace(0.1, 2, EXPERTS, device=device)
    case = whole_case(device, TOKENS, activation=om.Activation("silu", limit=limits), **options)
    layer = hybrid_of(case)
    replay, rebalancer = captured(device, lambda: call_of(layer, case)), om.Rebalancer(layer)
    for hot, repeats, moved in [([0, 4, 7], 1, 2), ([1, 2, 10], 8, 3)]:
        for _ in range(repeats):
            use_only(case, hot, replay)
        assert (a_round(rebalancer), resident(layer)) == (moved, hot)
        assert_right(case, replay())
    torch.save(layer, file := io.BytesIO())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (opened, dataclasses.replace(layer, stream=True)):
        assert_right(case, call_of(other, case))


@pytest.mark.parametrize("stream", [False, True], ids=["on_host", "streamed"])
def test_only_live_tokens_and_real_ids_count(device, stream):
    case = whole_case(device, 5)
    layer = hybrid_of(case, stream=stream)
    case.ids[:] = case.ids.new_tensor([[0, 2, 3], [0, -1, EXPERTS], [-1] * 3, [9, 0, 1], [5] * 3])
    call_of(layer, case, live_tokens=case.ids.new_tensor(4, dtype=torch.int32))
    assert use.counts_of(layer.cpu_experts).tolist() == [3, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 3]


def test_nothing_moves_too_soon_or_under_batch_invariant():
    case = whole_case("cpu", TOKENS // 2)
    usual = hybrid_of(case)
    case.change_experts(batch_invariant=True)
    for layer, moved in [(usual, 3), (hybrid_of(case), 0)]:
        rebalancer = om.Rebalancer(layer)
        use_only(case, [0, 1, 3], lambda layer=layer: call_of(layer, case))
        assert a_round(rebalancer) == 0
        use_only(case, [0, 1, 3], lambda layer=layer: call_of(layer, case))
        assert (rebalancer.step(), a_round(rebalancer)) == (0, moved)


def test_chance_alone_moves_few_experts():
    heat, on_gpu, on_host, moved = policy.Heat(128), set(range(32)), set(range(32, 128)), 0
    for _ in range(100):
        heat.add(torch.randint(128, (TOKENS * 4,)).bincount(minlength=128).tolist(), TOKENS)
        for pair in heat.swaps(on_gpu, on_host):
            on_gpu, on_host, moved = on_gpu ^ set(pair), on_host ^ set(pair), moved + 1
    assert moved < 100 * TOKENS * 4 / 100  # One for a hundred uses.


def test_a_patched_model_is_saved_and_reloaded_after_swaps(device, tmp_path):
    theirs = make_model("qwen3_moe")
    budget = 4 * 3 * models.HIDDEN * models.INTERMEDIATE * 4
    ours = patch(copy.deepcopy(theirs), budget)
    rebalancer, twin = om.Rebalancer(ours), copy.deepcopy(ours).to(device)
    first = copy.deepcopy(ours.to(device).state_dict())
    ours(torch.full((1, TOKENS), 7, device=device))
    assert a_round(rebalancer) > 0

    tokens = torch.randint(2, models.VOCABULARY, (2, 6))
    expected = theirs(tokens).logits
    twin.load_state_dict(ours.state_dict())
    ours.save_pretrained(tmp_path)
    for model in (ours, twin, type(theirs).from_pretrained(tmp_path).to(device)):
        assert error_of(model(tokens.to(device)).logits, expected) < 1e-4
    ours.load_state_dict(first)
    ours(torch.full((1, TOKENS), 7, device=device))
    assert a_round(rebalancer) > 0
    assert error_of(ours(tokens.to(device)).logits, expected) < 1e-4


def test_bad_layers():
    case = whole_case("cpu")
    gpu, cpu = hybrid_of(case).sides
    other = hybrid_of(whole_case("cpu", format="int8")).cpu_experts
    scale = cpu.down.scale[:1].expand_as(cpu.down.scale)
    shared = dataclasses.replace(cpu, down=dataclasses.replace(cpu.down, scale=scale))
    for layer, text in [
        (case.experts, "layers is a Experts"),
        (hybrid_of(case, range(4)), "do not both have an expert_map"),
        (om.Hybrid(gpu, other), "differ in format"),
        (om.Hybrid(gpu, shared), "share a tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=re.escape(text)):
            om.Rebalancer(layer)
