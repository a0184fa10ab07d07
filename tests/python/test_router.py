"""Routing on each device, against a plain PyTorch statement of the rules."""

import pytest
import torch

import model
import octomoe as om

RULES = {
    "mixtral": (8, {"top_k": 2}),
    "unnormalised": (60, {"top_k": 4, "renormalize": False}),
    "deepseek": (256, {"top_k": 8, "score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
    "group_max": (160, {"top_k": 6, "groups": 8, "top_groups": 3, "group_score": "max"}),
    "kimi": (384, {"top_k": 8, "score": "sigmoid"}),
    "sqrt_softplus": (100, {"top_k": 6, "score": "sqrt_softplus", "scale": 1.5}),
    "raw": (33, {"top_k": 33, "score": "none", "renormalize": False}),
    "groups_of_one": (40, {"top_k": 3, "groups": 40, "top_groups": 5}),
    "largest": (
        4096,
        {"top_k": 64, "score": "none", "groups": 2048, "top_groups": 99, "renormalize": False},
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_rule(device, rule, biased, dtype):
    experts, options = RULES[rule]
    router = om.Router(**options, bias=torch.randn(experts).to(device) / 8 if biased else None)
    logits = torch.randn(19, experts + 4).to(device, dtype)[:, :experts]
    ids, weights = router(logits)
    expected_ids, expected_weights = model.routing(router, logits)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert torch.equal(ids, expected_ids)
    # A few FP32 roundings.
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("levels", [1, 2, 5])
@pytest.mark.parametrize("rule", RULES)
def test_ties_go_to_the_lowest_index(device, rule, levels):
    experts, options = RULES[rule]
    logits = torch.randint(levels, (300, experts), device=device).float()
    router = om.Router(**options)
    assert torch.equal(router(logits)[0], model.routing(router, logits)[0])


def test_the_bias_is_read_at_each_call(device):
    router = om.Router(1, bias=torch.zeros(4, device=device))
    router.bias[2] = 1
    assert router(torch.zeros(4, device=device))[0].item() == 2
