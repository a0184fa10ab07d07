"""vLLM's functions. Those that need its own `quant_config` are in tests/engines."""

import pytest
import torch

import octomoe as om
from adapters import MODES, cutlass, engine_case, gpt_oss, make_input_fp8, tensors
from cases import assert_right, make_case
from conftest import Backend
from octomoe.compat import vllm


@pytest.mark.parametrize("tokens", [5, 600])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(device, mode, tokens):
    case, given = engine_case(device, mode, tokens=tokens)
    result = vllm.fused_experts(*tensors(case), **given)
    assert_right(case, result)
    assert torch.equal(result, case.run())


def test_ids_may_be_unsigned(device):
    case, given = engine_case(device)
    x, w1, w2, weights, ids = tensors(case)
    unsigned = ids.int().view(torch.uint32)
    assert torch.equal(vllm.fused_experts(x, w1, w2, weights, unsigned, **given), case.run())
    aligned = (vllm.moe_align_block_size(each, 16, 4) for each in (ids, unsigned))
    assert all(map(torch.equal, *aligned))


def test_every_argument_by_position(device):
    case, given = engine_case(device, total=8, activation="gelu")
    expert_map = case.ids.new_tensor([-1, 3, -1, 0, 2, -1, -1, 1])
    case.change_experts(expert_map=expert_map)
    case.options["weight_on"] = "gate_up"
    x, *rest = tensors(case)
    x, static = x.clone(), case.weights.new_ones(1)
    flags = (True, "gelu", True, True, False, False, False, False)
    scales = (given["w1_scale"], given["w2_scale"], None, None, static, static)
    assert vllm.fused_experts(x, *rest, *flags, 8, expert_map, *scales, [128, 128], True) is x
    assert_right(case, x)


ACTIVATIONS = {
    "gelu_tanh": ("gate_up", "gelu_tanh"),
    "relu2": ("gate_up", "relu2"),
    "swigluoai": ("interleaved", gpt_oss()),
    "swiglustep": ("gate_up", om.Activation("silu", limit=7, clamp="output")),
} | {f"{kind}_no_mul": ("ungated", kind) for kind in ("silu", "gelu", "gelu_tanh", "relu2")}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_later_activations(device, name):
    layout, activation = ACTIVATIONS[name]
    case, _ = engine_case(device, "fp32", layout=layout, activation=activation)
    case.x *= 6  # Past the limits.
    assert_right(case, vllm.fused_experts(*tensors(case), activation=name))


@pytest.mark.parametrize("intermediate", [96, 176, 320])
def test_halves_that_were_blocked_alone(device, intermediate):
    case, given = engine_case(device, intermediate=intermediate, pair=True)
    assert_right(case, vllm.fused_experts(*tensors(case), **given))


def test_stacked_halves_that_share_a_block(device):
    case, given = engine_case(device, intermediate=192)
    assert_right(case, vllm.fused_experts(*tensors(case), **given))


@pytest.mark.parametrize("inplace", [False, True])
def test_deep_gemm_has_no_size_limits(device, inplace):
    case, given = engine_case(device, tokens=3, hidden=200, intermediate=128, activation="gelu")
    case.change_experts(expert_map=case.ids.new_tensor([2, -1, 0, 1, 3]))
    x, w1, w2, *routing = tensors(case)
    x, scales = x.clone(), (given["w1_scale"], given["w2_scale"])
    result = vllm.deep_gemm_moe_fp8(
        x, w1, w2, *scales, *routing, inplace, "gelu", 5, case.experts.expert_map, None, None
    )
    assert (result is x) == inplace
    assert_right(case, result)


@pytest.mark.parametrize("mode", ["fp8 tensor", "fp8 channel"])
def test_cutlass(device, mode):
    case, _ = engine_case(device, mode, intermediate=128, total=6)
    case.change_experts(expert_map=case.ids.new_tensor([2, -1, 0, 1, -1, 3]))
    options = {"expert_map": case.experts.expert_map, "a1_scale": case.weights[:, :1]}
    result = cutlass(case, **options)
    assert result.dtype == torch.half
    assert_right(case, result)
    case.options["weight_on"] = "input"
    result = cutlass(case, **options, out_dtype=torch.bfloat16, apply_router_weight_on_input=True)
    assert result.dtype == torch.bfloat16
    assert_right(case, result)


def cpu_operator(case, method, **options):
    first, second = case.experts.gate_up, case.experts.down
    out = torch.full_like(case.x, torch.nan, dtype=torch.bfloat16)
    weights = (first.scale, second.scale, None, None, [128, 128], first.bias, second.bias)
    assert vllm.fused_experts_cpu(out, *tensors(case), method, *weights, **options) is None
    return out


def test_the_cpu_w8a8_operator(device):
    case = make_case(Backend(device, "a16"))
    make_input_fp8(case)
    case.options["x_scale"] = scale = case.options["x_scale"][:, :1]
    assert_right(case, cpu_operator(case, 5, is_vnni=False, a1_scale=scale))


@pytest.mark.parametrize(
    ("method", "options", "given"),
    [
        (0, {"format": "bf16", "activation": "gelu"}, {"act_method": 2}),
        (1, {"format": "int8", "scales": "channel", "activation": "gelu_tanh"}, {"act_method": 3}),
        (2, {}, {}),
        (
            4,
            {
                "format": "mxfp4",
                "bias": True,
                "layout": "interleaved",
                "activation": gpt_oss(limit=1),
            },
            {"act_method": 1, "alpha": 1.702, "limit": 1.0},
        ),
    ],
)
def test_the_cpu_operators_other_methods(device, method, options, given):
    case = make_case(Backend(device, "a16"), **options)
    assert_right(case, cpu_operator(case, method, is_vnni=False, **given))


@pytest.mark.parametrize("renormalize", [False, True])
def test_fused_topk(device, renormalize):
    x, logits = torch.empty(9, 4, device=device), torch.randn(9, 12, device=device)
    weights, ids = vllm.fused_topk(x, logits, 3, renormalize)
    best = logits.softmax(1).topk(3)
    torch.testing.assert_close(ids, best.indices.int())
    torch.testing.assert_close(
        weights, best.values / (best.values.sum(1, True) if renormalize else 1)
    )


def test_fused_topk_with_the_later_arguments(device):
    logits = torch.randn(2, 12, device=device)
    weights, ids, slots = vllm.fused_topk(logits, logits, 3, False, torch.int64, "sigmoid")
    torch.testing.assert_close((weights, ids), tuple(logits.sigmoid().topk(3)))
    assert slots.tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_groups_are_ranked_by_two_only_with_a_bias(device, score):
    logits = torch.tensor([[0.5, -4.0, 0.3, 0.2]], device=device)
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    weights, ids = vllm.grouped_topk(logits, logits, 2, False, 2, 1, score)
    assert ids.tolist() == [[0, 1]]
    torch.testing.assert_close(weights, scores[:, :2])
    bias = logits.new_tensor([0, 0, 0, 0.1])
    weights, ids = vllm.grouped_topk(logits, logits, 2, True, 2, 1, score, bias)
    assert ids.tolist() == [[3, 2]]
    torch.testing.assert_close(weights, scores[:, [3, 2]] / scores[:, 2:].sum())


def test_grouped_topk_takes_the_factor_and_the_bias_in_either_order(device):
    logits, bias = torch.randn(6, 16, device=device), torch.randn(16, device=device)
    given = (logits, logits, 4, True, 4, 2, "sigmoid")
    weights, ids = vllm.grouped_topk(*given, bias)
    for order in ((bias, 2.5), (2.5, bias)):
        torch.testing.assert_close(vllm.grouped_topk(*given, *order), (2.5 * weights, ids))
    padding = torch.arange(6, device=device) >= 4
    weights[4:], ids[4:] = 0, -1
    torch.testing.assert_close(vllm.grouped_topk(*given, 1.0, bias, padding), (weights, ids))
    torch.testing.assert_close(vllm.grouped_topk(*given[:4]), vllm.fused_topk(*given[:4]))


def aligned(ids, block, experts):
    """The slots and each block's expert, up to the padded count."""
    flat, slots, owners = ids.flatten().tolist(), [], []
    for expert in range(experts):
        own = [slot for slot, chosen in enumerate(flat) if chosen == expert]
        own += [len(flat)] * (-len(own) % block)
        slots += own
        owners += [expert] * (len(own) // block)
    return slots, owners


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "block"), [(0, 4, 4), (1, 9, 16), (50, 7, 4), (9, 5, 1)]
)
def test_align(device, tokens, experts, block, pad):
    ids = torch.randint(-1, experts, (tokens, 3), device=device)
    slots, owners, padded = vllm.moe_align_block_size(ids, block, experts, None, pad)
    expected_slots, expected_owners = aligned(ids, block, experts)
    length = ids.numel() + experts * (block - 1)
    blocks = -(-length // block)
    length = blocks * block if pad else length
    assert slots.dtype == owners.dtype == padded.dtype == torch.int32
    assert padded.tolist() == [len(expected_slots)]
    assert slots.tolist() == expected_slots + [ids.numel()] * (length - len(expected_slots))
    assert owners.tolist() == expected_owners + [-1] * (blocks - len(expected_owners))


def test_align_with_an_expert_map(device):
    ids = torch.tensor([[0, 2], [3, 2], [-1, 2]], device=device)
    expert_map = ids.new_tensor([-1, -1, 1, 0])
    slots, owners, padded = vllm.moe_align_block_size(ids, 2, 4, expert_map)
    assert (slots[: int(padded)].tolist(), owners[:4].tolist()) == (
        [0, 6, 1, 3, 5, 6, 2, 6],
        [-1, 1, 1, 0],
    )
    slots, owners, padded, kept = vllm.moe_align_block_size(
        ids, 2, 4, expert_map, False, True, True
    )
    assert (slots[: int(padded)].tolist(), owners[:3].tolist()) == ([2, 6, 1, 3, 5, 6], [0, 1, 1])
    assert kept.tolist() == [[-1], [1], [2], [3], [-1], [5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_int8_w8a8": True}, "use_int8_w8a8 is True, but must be False, since use_fp8_w8a8"),
        ({"use_fp8_w8a8": False}, "w1 has dtype torch.float8_e4m3fn, but .* unquantised"),
        ({"w1": torch.zeros(4, 16, 1024, dtype=torch.int32)}, "w1 has dtype .*packed for another"),
        ({"w2": torch.zeros(4, 2, 256, 128).to(torch.float8_e4m3fn)}, "w2 has shape .*packed for"),
        ({"w1_scale": None}, "w1_scale is missing"),
        ({"w2_scale": torch.ones(4, 2, 3)}, r"w2_scale has shape \[4, 2, 3\], but .*\[4, 2, 2\]"),
        ({"block_shape": [128]}, r"block_shape is \[128\], but must be a pair"),
        ({"activation": "situ"}, "activation is 'situ', but .* only a layer has activation_situ"),
        ({"activation": "tanh"}, "activation is 'tanh', but must be one of 'silu'"),
        ({"activation": "swigluoai_uninterleave"}, "gemm1_clamp_limit is None"),
        ({"inplace": None}, "inplace is None, but .* by keyword"),
        ({"use_int4_w4a16": "gelu"}, "use_int4_w4a16 is a str, but must be of type bool"),
        ({"global_num_experts": torch.arange(4)}, "global_num_experts is a Tensor"),
        ({"global_num_experts": 3}, "global_num_experts is 3"),
        ({"hidden_states": torch.ones(5, 100)}, r"hidden_states has shape \[5, 100\]"),
        ({"topk_ids": [[0, 1]]}, "topk_ids is a list"),
        ({"quant_config": {}}, "quant_config is .*, but must be None beside a flag"),
    ],
)
def test_refusals(change, message):
    case, given = engine_case("cpu")
    names = ("hidden_states", "w1", "w2", "topk_weights", "topk_ids")
    with pytest.raises((TypeError, ValueError), match=f"^fused_experts: {message}"):
        vllm.fused_experts(**dict(zip(names, tensors(case), strict=True)) | given | change)


def test_the_other_functions_refusals():
    case, _ = engine_case("cpu", "fp8 tensor")
    x, logits = case.x, torch.randn(5, 6)
    calls = {
        "fused_experts: quant_config is a dict": lambda: vllm.fused_experts(
            *tensors(case), quant_config={}
        ),
        "fused_experts_cpu: is_vnni is True.*packed": lambda: cpu_operator(case, 2),
        "fused_experts_cpu: moe_comp_method is 3.*packed": lambda: cpu_operator(
            case, 3, is_vnni=False
        ),
        "fused_experts_cpu: limit is None": lambda: cpu_operator(case, 2, act_method=1, alpha=1.0),
        "fused_experts_cpu: alpha is 1.0": lambda: cpu_operator(case, 2, alpha=1.0),
        "cutlass_moe_fp8: out_dtype is torch.int8": lambda: cutlass(case, out_dtype=torch.int8),
        r"cutlass_moe_fp8: w1_q.stride\(1\) is 256": lambda: vllm.cutlass_moe_fp8(
            *tensors(case)[:3], *[x] * 8
        ),
        r"fused_topk: gating_output has shape \[4, 6\]": lambda: vllm.fused_topk(
            x, logits[:4], 2, True
        ),
        "fused_topk: topk is 0": lambda: vllm.fused_topk(x, logits, 0, True),
        "grouped_topk: topk_group is 3": lambda: vllm.grouped_topk(x, logits, 2, True, 2, 3),
        "grouped_topk: scoring_func is 'tanh'": lambda: vllm.grouped_topk(
            x, logits, 2, True, 2, 1, "tanh"
        ),
        "moe_align_block_size: block_size is 0": lambda: vllm.moe_align_block_size(case.ids, 0, 4),
        "moe_align_block_size: expert_map has shape": lambda: vllm.moe_align_block_size(
            case.ids, 2, 4, case.ids[0]
        ),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            call()
