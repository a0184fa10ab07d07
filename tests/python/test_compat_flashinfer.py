"""FlashInfer's function, and the FlashInfer-Bench solution that calls it."""

import pytest
import torch

import octomoe as om
from adapters import flashinfer_case
from cases import assert_right
from flashinfer_solution import check
from octomoe.compat.flashinfer import trtllm_fp8_block_scale_moe


def routed(method, logits, top_k, bias=0, factor=1, groups=1, top_groups=1, normalize=True):
    """Each routing type, as FlashInfer describes it."""
    sigmoid, softmax = logits.sigmoid(), logits.softmax(1)
    rank = {2: sigmoid + bias, 7: sigmoid + bias, 11: logits + bias, 12: logits + bias}.get(
        method, logits
    )
    if method == 2 and groups > 1:
        grouped = rank.unflatten(1, (groups, -1))
        worst = grouped.topk(2).values.sum(2).topk(groups - top_groups, largest=False).indices
        rank = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -9).flatten(1)
    ids = rank.topk(top_k).indices
    weights = {0: softmax, 1: softmax, 4: softmax, 5: logits}.get(method, sigmoid).gather(1, ids)
    if method in (1, 2, 4, 7, 11) or (method == 6 and normalize):
        weights = weights / weights.sum(1, True)
    return ids, weights * (factor if method in (2, 7, 11, 12) else 1)


def assert_matches(case, given, **rule):
    method = given.get("routing_method_type", 0)
    case.ids, case.weights = routed(method, given["routing_logits"], given["top_k"], **rule)
    result = trtllm_fp8_block_scale_moe(**given)
    assert result.dtype == torch.bfloat16
    assert_right(case, result)
    return result


@pytest.mark.parametrize("tokens", [5, 600])
@pytest.mark.parametrize("method", [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12])
def test_every_routing_type(device, method, tokens):
    top_k = 1 if method == 3 else 3
    case, given = flashinfer_case(device, total=16, experts=8, first=4, top_k=top_k, tokens=tokens)
    bias = torch.randn(16, device=device).bfloat16() / 4
    replay = torch.full((tokens + 2, top_k), -7, dtype=torch.int16, device=device)
    given |= {"routing_method_type": method, "routing_bias": bias, "routed_scaling_factor": 2.5}
    given |= {"n_group": 4, "topk_group": 2}
    rule = {"bias": bias, "factor": 2.5, "groups": 4, "top_groups": 2}
    result = assert_matches(case, given, **rule)
    assert torch.equal(trtllm_fp8_block_scale_moe(**given, routing_replay_out=replay), result)
    assert replay.tolist() == case.ids.tolist() + [[-7] * top_k] * 2


def test_groups_are_ranked_by_two_without_a_bias_too(device):
    case, given = flashinfer_case(device, tokens=40)
    given |= {"routing_method_type": 2, "n_group": 4, "topk_group": 1}
    assert_matches(case, given, groups=4, top_groups=1)


def test_sigmoid_renorm_can_leave_the_weights_alone(device):
    case, given = flashinfer_case(device)
    assert_matches(
        case, given | {"routing_method_type": 6, "norm_topk_prob": False}, normalize=False
    )


@pytest.mark.parametrize("method", [3, 9])
def test_large_logits_do_not_tie(device, method):
    case, given = flashinfer_case(device, top_k=1)
    given["routing_logits"] += 40
    assert_matches(case, given | {"routing_method_type": method})


def test_numbers_and_biases_for_each_expert(device):
    alpha, beta, limit = torch.rand(3, 8, device=device) + 0.5
    activation = om.Activation("silu", alpha=alpha, beta=beta, limit=limit)
    case, given = flashinfer_case(device, activation=activation, bias=True)
    given |= {"gemm1_alpha": alpha, "gemm1_beta": beta, "gemm1_clamp_limit": limit}
    given |= {"gemm1_bias": case.experts.gate_up.bias, "gemm2_bias": case.experts.down.bias}
    assert_matches(case, given)


@pytest.mark.parametrize(
    ("number", "kind", "layout"), [(4, "gelu", "up_gate"), (6, "relu2", "ungated")]
)
def test_the_other_activations(device, number, kind, layout):
    case, given = flashinfer_case(device, activation=kind, layout=layout)
    assert_matches(case, given | {"activation_type": number})


def test_sizes_that_end_inside_a_block(device):
    case, given = flashinfer_case(device, hidden=208, intermediate=96, pair=True, layout="gate_up")
    assert_matches(case, given)


def test_the_callers_own_memory(device):
    case, given = flashinfer_case(device)
    output = torch.empty(5, 256, dtype=torch.bfloat16, device=device)
    scratch = torch.empty(case.experts.workspace_bytes(5, 2), dtype=torch.uint8, device=device)
    assert assert_matches(case, given | {"output": output, "workspace_buffer": scratch}) is output


def test_fused_shared_experts(device):
    case, given = flashinfer_case(device, experts=10)
    given |= {"routing_method_type": 2, "routed_scaling_factor": 2.5, "num_fused_shared_experts": 2}
    ids, weights = routed(2, given["routing_logits"], 2, factor=2.5)
    case.ids = torch.cat([ids, ids.new_tensor([[8, 9]] * 5)], 1)
    case.weights = torch.cat([weights, weights.new_ones(5, 2)], 1)
    assert_right(case, trtllm_fp8_block_scale_moe(**given))


@pytest.mark.parametrize("method", [2, 9])
def test_no_tokens(device, method):
    _, given = flashinfer_case(device)
    given |= {name: given[name][:0] for name in ("routing_logits", "hidden_states")}
    given["hidden_states_scale"] = given["hidden_states_scale"][:, :0]
    assert trtllm_fp8_block_scale_moe(**given, routing_method_type=method).shape == (0, 256)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_shuffled_weight": True}, "use_shuffled_weight is True.*packed"),
        ({"weight_layout": 2}, "weight_layout is 2.*packed"),
        ({"do_finalize": False}, "do_finalize is False"),
        ({"fp8_quantization_type": 2}, "fp8_quantization_type is 2"),
        ({"routing_method_type": 10}, "routing_method_type is 10, but must be one of 0, 1"),
        ({"routing_method_type": 3}, "top_k is 2, but must be 1"),
        ({"routing_method_type": 2, "n_group": 2}, "topk_group is a NoneType"),
        (
            {"routing_method_type": 7, "routing_bias": torch.ones(7)},
            r"routing_bias has shape \[7\]",
        ),
        ({"activation_type": 9}, "activation_type is 9"),
        ({"activation_type": 4, "gemm1_beta": torch.ones(8)}, "gemm1_beta was given"),
        ({"gemm1_alpha": torch.ones(7)}, r"gemm1_alpha has shape \[7\]"),
        ({"valid_hidden_size": 200}, "valid_hidden_size is 200"),
        ({"hidden_states_scale": torch.ones(5, 2)}, r"hidden_states_scale has shape .*\[2, 5\]"),
        ({"hidden_states_scale": None}, "hidden_states_scale is missing"),
        ({"num_experts": 16}, r"routing_logits has shape \[5, 8\], but must be \[5, 16\]"),
        ({"intermediate_size": 128}, "gemm2_weights has shape .*intermediate_size"),
        ({"local_num_experts": 4}, "gemm2_weights has shape .*local_num_experts"),
        ({"local_expert_offset": -1}, "local_expert_offset is -1"),
        ({"local_expert_offset": 4}, "local_expert_offset is 4, but must be from 0 to 0"),
        ({"gemm1_weights_scale": torch.ones(8, 2, 4)}, "gemm1_weights_scale has shape"),
        ({"num_fused_shared_experts": 1, "local_num_experts": 7}, "local_num_experts is 7"),
        (
            {"routing_replay_out": torch.ones(4, 2).short()},
            r"routing_replay_out has shape \[4, 2\]",
        ),
        ({"routing_replay_out": torch.ones(5, 2)}, "routing_replay_out.dtype is torch.float32"),
        ({"workspace_buffer": torch.ones(8).byte()}, "workspace_buffer has"),
    ],
)
def test_refusals(change, message):
    _, given = flashinfer_case("cpu")
    with pytest.raises((TypeError, ValueError), match=f"^trtllm_fp8_block_scale_moe: {message}"):
        trtllm_fp8_block_scale_moe(**given | change)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_benchmarks_solution(device, as_tensors):
    weights = check.random_weights(device, hidden=256, intermediate=128)
    inputs = check.random_tokens(80, device, hidden=256) + weights
    last = (torch.tensor(96), torch.tensor(2.5)) if as_tensors else (96, 2.5)
    expected = check.reference(*inputs, 96, 2.5)
    result = check.run(*inputs, *last)
    assert expected.any()
    assert check.matched(result, expected, check.CONTEST) >= check.CONTEST.share
    assert check.relative_error(result, expected) < 0.05
