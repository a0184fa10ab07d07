"""SGLang's functions."""

import dataclasses

import pytest
import torch
from torch.nn import functional

import octomoe as om
from adapters import MODES, engine_case, gpt_oss, make_input_fp8, tensors
from cases import assert_right, make_case, random_weight
from conftest import Backend
from octomoe.compat import sglang
from octomoe.compat.sglang import MoeRunnerConfig, StandardTopKOutput


def configured(case, given, **config):
    x, w1, w2, *routing = tensors(case)
    biases = (case.experts.gate_up.bias, case.experts.down.bias)
    config = MoeRunnerConfig(**{"inplace": False} | config)
    return sglang.fused_experts(
        x, w1, w2, StandardTopKOutput(*routing, None), config, *biases, **given
    )


@pytest.mark.parametrize("tokens", [5, 600])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(device, mode, tokens):
    case, given = engine_case(device, mode, tokens=tokens, bias=True)
    static = case.weights.new_ones(1)
    result = configured(case, given | {"a1_scale": static, "a2_scale": static})
    assert_right(case, result)
    assert torch.equal(result, case.run())


#: A config, and the layout, activation and call options that it means.
OPTIONS = {
    "weight on input": (
        {"apply_router_weight_on_input": True},
        "gate_up",
        "silu",
        {"weight_on": "gate_up"},
    ),
    "alpha": (
        {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 1.0},
        "interleaved",
        gpt_oss(alpha=1.5, limit=1),
        {},
    ),
    "alpha on halves": (
        {
            "gemm1_alpha": 1.5,
            "gemm1_clamp_limit": 1.0,
            "gate_up_interleaved": False,
            "gemm1_beta": 0.5,
        },
        "gate_up",
        gpt_oss(alpha=1.5, limit=1, beta=0.5),
        {},
    ),
    "limit": (
        {"gemm1_clamp_limit": 1.0},
        "gate_up",
        om.Activation("silu", limit=1, clamp="output"),
        {},
    ),
    "swiglu limit": ({"swiglu_limit": 1.0}, "gate_up", om.Activation("silu", limit=1), {}),
    "gelu, all experts": (
        {"activation": "gelu", "num_experts": 4, "num_local_experts": 4},
        "gate_up",
        "gelu",
        {},
    ),
    "gelu, some experts": (
        {"activation": "gelu", "num_experts": 8, "num_local_experts": 4},
        "gate_up",
        "gelu_tanh",
        {},
    ),
    "gelu, no counts": ({"activation": "gelu"}, "gate_up", "gelu_tanh", {}),
    "situ": (
        {"activation": "situ", "gemm1_alpha": 0.7, "gemm1_clamp_limit": 1.5},
        "gate_up",
        om.Activation("situ", gate_cap=0.7, up_cap=1.5),
        {},
    ),
    "situ, no numbers": ({"activation": "situ"}, "gate_up", om.Activation("situ", gate_cap=4), {}),
    "capped relu2": (
        {"activation": "relu2", "is_gated": False, "gemm1_clamp_limit": 0.7},
        "ungated",
        om.Activation("relu2", gate_cap=0.7),
        {},
    ),
    "factor": ({"routed_scaling_factor": 2.5}, "gate_up", "silu", {"scale": 2.5}),
    "no combine": (
        {"no_combine": True, "routed_scaling_factor": 2.5},
        "gate_up",
        "silu",
        {"combine": False},
    ),
} | {
    f"ungated {kind}": ({"activation": kind, "is_gated": False}, "ungated", kind, {})
    for kind in ("silu", "gelu", "relu2")
}


@pytest.mark.parametrize("mode", ["fp32", "fp8 block"])  # Only FP32 tells the two GELUs apart.
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(device, name, mode):
    config, layout, activation, options = OPTIONS[name]
    case, given = engine_case(device, mode, bias=True, layout=layout, activation=activation)
    case.options = options
    case.ids[1, 0] = case.ids[3] = -1
    assert_right(case, configured(case, given, **config))


def test_no_combine_can_be_unweighted(device):
    case, given = engine_case(device)
    result = configured(case, given, no_combine=True, no_combine_keep_router_weight=False)
    case.options["combine"] = False
    case.weights.fill_(1)
    assert_right(case, result)


def test_the_factor_at_top_1(device):
    case, given = engine_case(device, top_k=1)
    case.options["scale"] = 2.5
    assert_right(case, configured(case, given, routed_scaling_factor=2.5))


def test_the_default_config_overwrites_the_input(device):
    case, _ = engine_case(device, "bf16")
    x, w1, w2, *routing = tensors(case)
    x = x.clone()
    assert sglang.fused_moe(x, w1, w2, StandardTopKOutput(*routing, None)) is x
    assert_right(case, x)


def test_every_argument_by_position(device):
    case, given = engine_case(device, bias=True, layout="interleaved", activation=gpt_oss(limit=1))
    case.options = {"weight_on": "gate_up", "scale": 2.5}
    x, *rest = tensors(case)
    rest += [case.experts.gate_up.bias, case.experts.down.bias]
    scales = (given["w1_scale"], given["w2_scale"], None, None, None, None, [128, 128])
    middle = ("silu", True, True, True, False, False, False, False, *scales)
    last = (2.5, 1.702, 1.0, True)
    assert_right(case, sglang.fused_experts_impl(x, *rest, False, *middle, False, *last))
    assert_right(case, sglang.outplace_fused_experts(x, *rest, *middle, False, *last))
    x = x.clone()
    assert sglang.inplace_fused_experts(x, *rest, *middle, *last) is None
    assert_right(case, x)


@pytest.mark.parametrize("mode", ["fp8 tensor", "int8 channel"])
def test_padded_weights(device, mode):
    case, given = engine_case(device, mode)
    x, *matrices, weights, ids = tensors(case)
    padded = [
        functional.pad(w.view(torch.uint8), (0, 128), value=127).view(w.dtype) for w in matrices
    ]
    assert_right(case, sglang.fused_experts_impl(x, *padded, weights, ids, **given))


def test_input_that_is_already_quantised(device):
    case, given = engine_case(device, tokens=8)
    x, w1, w2, weights, ids = tensors(case)
    make_input_fp8(case)
    given |= {"a1_q": case.x, "a1_scale": case.options["x_scale"]}
    result = sglang.outplace_fused_experts(x[:5] * 0, w1, w2, weights[:5], ids[:5], **given)
    case = dataclasses.replace(case, x=case.x[:5], ids=ids[:5], weights=weights[:5])
    case.options["x_scale"] = given["a1_scale"][:5]
    assert_right(case, result)


def test_down_with_blocks_of_its_own(device):
    case, given = engine_case(device)
    case.change_experts(down=random_weight(4, 256, 256, device, scales=(128, 64)))
    given |= {"w2_scale": case.experts.down.scale, "w2_block_shape": [128, 64]}
    assert_right(case, configured(case, given))


@pytest.mark.parametrize(
    ("method", "options", "last"),
    [
        (0, {"format": "bf16"}, (False,)),
        (1, {"format": "int8", "scales": "channel"}, (False,)),
        (2, {"activation": "gelu"}, (None, None, None, None, False, "gelu")),
        (
            4,
            {
                "format": "mxfp4",
                "layout": "interleaved",
                "activation": gpt_oss(limit=1),
                "bias": True,
            },
            (1.702, 1.0, False),
        ),
    ],
)
def test_the_cpu_operator(device, method, options, last):
    case = make_case(Backend(device, "a16"), **options)
    case.ids[1, 0] = -1
    first, second = case.experts.gate_up, case.experts.down
    biases = () if first.bias is None else (first.bias, second.bias)
    rest = (method, first.scale, second.scale, None, None, [128, 128], *biases, *last)
    x, *given = tensors(case)
    assert_right(case, sglang.fused_experts_cpu(x, *given, False, *rest))
    x = x.clone()
    assert sglang.fused_experts_cpu(x, *given, True, *rest) is x
    assert_right(case, x)


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"inplace": True, "no_combine": True}, {}, "inplace is True, but must be False"),
        ({"gemm1_alpha": 1.702}, {}, "gemm1_clamp_limit is None"),
        ({"gemm1_clamp_limit": -1.0}, {}, "gemm1_clamp_limit is -1"),
        ({"activation": "gelu", "gemm1_clamp_limit": 7.0}, {}, "gemm1_clamp_limit is 7.0"),
        ({"is_gated": False, "gemm1_alpha": 1.0}, {}, "gemm1_alpha is 1.0"),
        ({"gemm1_clamp_limit": 7.0, "swiglu_limit": 10}, {}, "swiglu_limit is 10"),
        ({"activation": "situ", "is_gated": False}, {}, "is_gated is False"),
        ({"activation": "situ", "gemm1_clamp_limit": -1.0}, {}, "gemm1_clamp_limit is -1"),
        ({"activation": "relu2", "gemm1_clamp_limit": 1.0}, {}, "gemm1_clamp_limit is 1.0"),
        ({"is_gated": False}, {}, r"w1 has shape \[4, 512, 256\]"),
        ({"routed_scaling_factor": "2"}, {}, "routed_scaling_factor is a str"),
        ({}, {"fuse_swiglu_interleaved": True}, "fuse_swiglu_interleaved is True.*packed"),
        ({}, {"defer_sum": True}, "defer_sum is True"),
        ({}, {"a1_q": torch.ones(5, 256)}, "a1_scale is a NoneType"),
        ({}, {"a1_q": torch.ones(5, 256), "block_shape": [128, 64]}, r"block_shape is \[128, 64\]"),
    ],
)
def test_refusals(config, change, message):
    case, given = engine_case("cpu")
    with pytest.raises((TypeError, ValueError), match=f"^fused_experts: {message}"):
        configured(case, given | change, **config)


def test_the_other_functions_refusals():
    given = tensors(engine_case("cpu", "bf16")[0])
    for last, message in (((True,), "is_vnni is True.*packed"), ((), "is_vnni is None")):
        with pytest.raises(ValueError, match=f"^fused_experts_cpu: {message}"):
            sglang.fused_experts_cpu(*given, False, 0, *[None] * 5, *last)
    with pytest.raises(TypeError, match=r"^fused_moe: topk_output is a Tensor"):
        sglang.fused_moe(*given[:4])
    with pytest.raises(TypeError, match=r"^fused_moe: moe_runner_config is a dict"):
        sglang.fused_moe(*given[:3], (*given[3:], None), {})
