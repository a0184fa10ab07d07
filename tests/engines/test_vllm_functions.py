"""The adapters with vLLM's own types, and beside its own functions."""

import vllm_setup  # isort: skip (it must come before vLLM)

import inspect

import pytest
import torch
from vllm import _cpu_ops
from vllm.model_executor.layers.fused_moe import config, fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.router import fused_topk_router, grouped_topk_router

import octomoe as om
from adapters import engine_case, gpt_oss, tensors
from cases import assert_right, make_case
from conftest import Backend
from octomoe.compat import vllm as ours

DEVICE = vllm_setup.DEVICE


@pytest.mark.parametrize(
    "theirs",
    [
        fused_moe.fused_experts,
        fused_topk_router.fused_topk,
        grouped_topk_router.grouped_topk,
        moe_align_block_size,
        _cpu_ops.fused_experts_cpu,
    ],
    ids=lambda function: function.__name__,
)
def test_we_take_all_its_arguments(theirs):
    own = inspect.signature(getattr(ours, theirs.__name__)).parameters
    assert set(inspect.signature(theirs).parameters) <= set(own)


GROUPS = {"scales": (1, 64), "scale_dtype": torch.bfloat16}
#: A maker of configs, its arguments beside the scales, and the options for such weights.
CONFIGS = {
    "fp8 tensor": (config.fp8_w8a8_moe_quant_config, {}, {"scales": "tensor"}),
    "fp8 channel": (
        config.fp8_w8a8_moe_quant_config,
        {"per_act_token_quant": True, "per_out_ch_quant": True},
        {"scales": "channel"},
    ),
    "fp8 block": (config.fp8_w8a8_moe_quant_config, {"block_shape": [128, 128]}, {}),
    "fp8 w8a16": (config.fp8_w8a16_moe_quant_config, {"block_shape": [128, 128]}, {}),
    "int8": (
        config.int8_w8a8_moe_quant_config,
        {"a1_scale": None, "a2_scale": None, "per_act_token_quant": True},
        {"format": "int8", "scales": "channel"},
    ),
    "w8a16": (config.int8_w8a16_moe_quant_config, {}, {"format": "int8", "scales": "channel"}),
    "w8a16 group": (
        config.int8_w8a16_moe_quant_config,
        {"block_shape": [0, 64]},
        {"format": "uint8", "zero": "plain", **GROUPS},
    ),
    "w4a16": (
        config.int4_w4a16_moe_quant_config,
        {"block_shape": [0, 64]},
        {"format": "int4", "zero": "packed", **GROUPS},
    ),
    "mxfp4": (config.mxfp4_w4a16_moe_quant_config, {}, {"format": "mxfp4"}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_quant_config(name):
    make, given, options = CONFIGS[name]
    case = make_case(Backend(DEVICE, "a16"), bias=True, **options)
    first, second = case.experts.gate_up, case.experts.down
    zeros = {} if first.zero is None else {"w1_zp": first.zero, "w2_zp": second.zero}
    described = make(
        first.scale, second.scale, w1_bias=first.bias, w2_bias=second.bias, **given, **zeros
    )
    assert_right(
        case,
        ours.fused_experts(*tensors(case), activation=MoEActivation.SILU, quant_config=described),
    )


def test_nvfp4_with_16_bit_activations():
    case = make_case(Backend(DEVICE, "a16"), format="nvfp4")
    first, second = case.experts.gate_up, case.experts.down
    described = config.nvfp4_w4a16_moe_quant_config(
        first.global_scale, second.global_scale, first.scale, second.scale
    )
    assert_right(case, ours.fused_experts(*tensors(case), quant_config=described))


def test_mxfp4_with_8_bit_activations_is_fast():
    case = make_case(Backend(DEVICE, "fast"), format="mxfp4", tokens=600)
    scales = case.experts.gate_up.scale, case.experts.down.scale
    described = config.mxfp4_mxfp8_moe_quant_config(*scales, is_scale_swizzled=False)
    assert torch.equal(ours.fused_experts(*tensors(case), quant_config=described), case.run())
    with pytest.raises(ValueError, match=r"quant_config\.is_scale_swizzled is True"):
        ours.fused_experts(
            *tensors(case), quant_config=config.mxfp4_mxfp8_moe_quant_config(*scales)
        )


@pytest.mark.parametrize(
    ("activation", "numbers", "layout", "meaning"),
    [
        (MoEActivation.SILU, (None, None, 1.0), "gate_up", om.Activation("silu", limit=1)),
        (MoEActivation.SWIGLUOAI, (), "interleaved", gpt_oss()),
        (MoEActivation.SWIGLUOAI_UNINTERLEAVE, (1.702, 1.0, 1.0), "gate_up", gpt_oss(limit=1)),
        (MoEActivation.RELU2_NO_MUL, (), "ungated", "relu2"),
    ],
)
def test_the_configs_numbers(activation, numbers, layout, meaning):
    case, _ = engine_case(DEVICE, "bf16", bias=True, layout=layout, activation=meaning)
    described = config.biased_moe_quant_config(
        case.experts.gate_up.bias, case.experts.down.bias, *numbers
    )
    assert_right(
        case, ours.fused_experts(*tensors(case), activation=activation, quant_config=described)
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"quant_dtype": "nvfp4"}, "quant_dtype is 'nvfp4'"),
        ({"quant_dtype": "mxfp4"}, "quant_dtype is 'mxfp4'"),
        ({"g1_alphas": torch.ones(4)}, "g1_alphas was given.*packed"),
    ],
)
def test_configs_that_we_lack(given, message):
    case, _ = engine_case(DEVICE)
    with pytest.raises(ValueError, match=f"^fused_experts: quant_config.{message}"):
        ours.fused_experts(*tensors(case), quant_config=config.FusedMoEQuantConfig.make(**given))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_grouped_topk_agrees(score, biased):
    logits = torch.randn(50, 64, device=DEVICE)
    given = (logits, logits, 6, True, 8, 3, score, 2.5, logits[0] / 50 if biased else None)

    def shares(weights, ids):
        return torch.zeros_like(logits).scatter(1, ids.long(), weights)

    with torch.compiler.set_stance("force_eager"):
        theirs = grouped_topk_router.grouped_topk(*given)
    torch.testing.assert_close(shares(*ours.grouped_topk(*given)), shares(*theirs))
