"""Bad input gets an error that names the argument, before anything is written."""

import re
from dataclasses import replace

import pytest
import torch
from torch import ones, zeros

import octomoe as om
from cases import make_case
from conftest import Backend
from model import FP8


def fp8(*shape):
    return zeros(shape).to(FP8)


def ints(*shape):
    return zeros(shape, dtype=torch.int32)


GATE_UP = om.Weight(fp8(4, 256, 384), ones(4, 2, 3), block=(128, 128))
DOWN = om.Weight(fp8(4, 384, 128), ones(4, 3, 1), block=(128, 128))
HALF = om.Weight(fp8(4, 128, 384), ones(4))
PACKED = zeros(4, 6, 32, dtype=torch.uint8)
INT4 = om.Weight(PACKED, ones(4, 6, 2), block=(1, 32), format="int4")
NVFP4 = om.quantize(ones(4, 64, 64), "nvfp4")
PER_HALF = replace(NVFP4, global_scale=ones(4, 2))
EXPERTS = om.Experts(GATE_UP, DOWN)
X = ones(5, 384)


def experts(**options):
    return lambda: om.Experts(**{"gate_up": GATE_UP, "down": DOWN} | options)


def capped(kind, layout="gate_up", **caps):
    gate_up = HALF if layout == "ungated" else GATE_UP
    return lambda: om.Experts(gate_up, DOWN, layout=layout, activation=om.Activation(kind, **caps))


CONSTRUCTION = [
    (lambda: om.Weight([1]), TypeError, "data is a list"),
    (lambda: om.Weight(ones(1, 2, 2).double()), TypeError, "data has dtype float64"),
    (
        lambda: om.Weight(ones(1, 2, 2).to(torch.float8_e5m2)),
        TypeError,
        "data has dtype torch.float8_e5m2",
    ),
    (lambda: om.Weight(ones(1, 2, 2), ones(1)), ValueError, "fp32 weights have no scale"),
    (lambda: om.Weight(ones(1, 2, 2), block=(1, 2)), ValueError, "block was given"),
    (lambda: om.Weight(PACKED, format="mxfp4"), ValueError, "mxfp4 weights need one"),
    (
        lambda: om.Weight(PACKED, ones(4, 6, 2), format="mxfp4"),
        TypeError,
        "scale has dtype float32",
    ),
    (lambda: replace(INT4, format="mxfp4", block=(1, 16)), ValueError, "must be [1, 32]"),
    (lambda: replace(NVFP4, block=(1, 32)), ValueError, "for nvfp4 it must be [1, 16]"),
    (
        lambda: replace(NVFP4, scale=ones(4, 64, 4).byte()),
        TypeError,
        "scale has dtype uint8, but must be float8_e4m3fn",
    ),
    (lambda: replace(NVFP4, scale=fp8(4, 64, 2)), ValueError, "need [4, 64, 4]"),
    (lambda: replace(NVFP4, format="int4"), TypeError, "scale has dtype float8_e4m3fn"),
    (lambda: replace(NVFP4, zero=ones(4, 64, 4).byte()), ValueError, "nvfp4 weights have no zero"),
    (lambda: replace(NVFP4, global_scale=None), ValueError, "global_scale is missing"),
    (lambda: replace(NVFP4, global_scale=0.5), TypeError, "global_scale is a float"),
    (
        lambda: replace(NVFP4, global_scale=ones(4).half()),
        TypeError,
        "global_scale has dtype float16",
    ),
    (
        lambda: replace(NVFP4, global_scale=ones(())),
        ValueError,
        "global_scale has shape [], but must be [4] (per expert) or [4, 2]",
    ),
    (
        lambda: replace(NVFP4, global_scale=ones(4, 64)),
        ValueError,
        "global_scale has shape [4, 64]",
    ),
    (lambda: replace(INT4, global_scale=ones(4)), ValueError, "global_scale was given, but int4"),
    (
        experts(gate_up=(NVFP4, NVFP4), down=PER_HALF),
        ValueError,
        "down.global_scale has shape [4, 2]",
    ),
    (
        experts(gate_up=(NVFP4, PER_HALF), down=NVFP4),
        ValueError,
        "up.global_scale has shape [4, 2]",
    ),
    (
        experts(gate_up=PER_HALF, down=NVFP4, layout="ungated"),
        ValueError,
        "gate_up.global_scale has shape [4, 2]",
    ),
    (
        experts(gate_up=(NVFP4, NVFP4), down=NVFP4, precision="a8"),
        ValueError,
        'one of "fp8", "int8", "int4", "mxfp4". precision="fast" takes any',
    ),
    (
        experts(gate_up=om.quantize(ones(4, 256, 384), "mxfp4"), precision="a8"),
        ValueError,
        'gate_up.format is "mxfp4" and down.format "fp8"',
    ),
    (experts(activation="situ"), ValueError, "activation.gate_cap is missing"),
    (capped("silu", gate_cap=4), ValueError, 'gate_cap was given, but only "situ" and "relu2"'),
    (capped("relu2", up_cap=4), ValueError, "activation.up_cap was given"),
    (capped("situ", "ungated", gate_cap=4, up_cap=4), ValueError, 'only a gated "situ"'),
    (capped("situ", gate_cap=0), ValueError, "activation.gate_cap is 0, but must be from 1e-30"),
    (capped("situ", gate_cap=torch.nan), ValueError, "activation.gate_cap is nan"),
    (capped("situ", gate_cap=4, up_cap=-1), ValueError, "activation.up_cap is -1"),
    (capped("situ", gate_cap=4, up_cap=torch.inf), ValueError, "activation.up_cap is inf"),
    (capped("situ", gate_cap=ones(4)), TypeError, "gate_cap is a Tensor, but must be a number"),
    (lambda: replace(INT4, format=None), ValueError, 'pass format="int4"'),
    (lambda: replace(INT4, block=(1, 33)), ValueError, "both must be even"),
    (lambda: replace(INT4, zero=ones(4, 6, 2)), TypeError, "zero has dtype float32"),
    (
        lambda: replace(INT4, zero=PACKED),
        ValueError,
        "must be [4, 6, 2], one for each scale, or [4, 3, 2]",
    ),
    (
        lambda: om.Weight(PACKED.char(), ones(4), zero=ones(4).byte()),
        ValueError,
        "int8 weights have no zero",
    ),
    (
        experts(gate_up=INT4, down=ones(4, 32, 3)),
        ValueError,
        "must be [4, 6, 16], which is [experts, 2 * intermediate, hidden / 2]",
    ),
    (lambda: om.Weight(ones(1, 2, 2), format="fp8"), TypeError, "but must be float8_e4m3fn"),
    (lambda: replace(DOWN, format="fp6"), ValueError, "format is 'fp6'"),
    (lambda: om.Weight(fp8(2, 2), ones(2)), ValueError, "data has shape [2, 2]"),
    (lambda: om.Weight(fp8(0, 2, 2), ones(0)), ValueError, "1 to 4096 experts"),
    (lambda: om.Weight(fp8(4097, 1, 1), ones(4097)), ValueError, "1 to 4096 experts"),
    (lambda: om.Weight(fp8(1, 4, 4).mT, ones(1)), ValueError, "data has strides [16, 1, 4]"),
    (lambda: om.Weight(fp8(1, 2, 2)), ValueError, "scale is missing"),
    (lambda: replace(DOWN, scale=ints(4, 3, 1)), TypeError, "scale has dtype int32"),
    (
        lambda: replace(DOWN, scale=ones(4, 1, 3)),
        ValueError,
        "need [4, 3, 1] (one scale per 128x128 block). The last two axes look swapped",
    ),
    (lambda: replace(GATE_UP, block=None), ValueError, "pass block="),
    (lambda: replace(HALF, scale=ones(3)), ValueError, "scale has shape [3]"),
    (lambda: replace(HALF, scale=ones(())), ValueError, "scale has shape []"),
    (lambda: replace(DOWN, scale=ones(4, 3, 1, device="meta")), TypeError, "on meta"),
    (lambda: replace(DOWN, block=128), TypeError, "block is 128"),
    (lambda: replace(DOWN, block=(0, 128)), ValueError, "block is [0, 128]"),
    (lambda: replace(DOWN, offset=(0, 128)), ValueError, "offset is [0, 128]"),
    (lambda: replace(HALF, offset=(1, 0)), ValueError, "without block"),
    (lambda: replace(DOWN, zero=ones(4, 3, 1).byte()), ValueError, "zero was given"),
    (
        lambda: replace(DOWN, bias=ones(4, 128)),
        ValueError,
        "bias has shape [4, 128], but must be [4, 384]",
    ),
    (lambda: om.Weight(fp8(1, 384, 128), ones(1, 4, 1), block=(128, 128)), ValueError, "as a pair"),
    (
        experts(gate_up=replace(GATE_UP, offset=(64, 0), scale=ones(4, 3, 3))),
        ValueError,
        "as a pair",
    ),
    (
        experts(gate_up=ones(4, 256, 384).bfloat16(), precision="a8"),
        ValueError,
        'gate_up.format is "bf16"',
    ),
    (experts(gate_up=[HALF] * 4), TypeError, "gate_up is a list"),
    (
        experts(gate_up=HALF),
        ValueError,
        "gate_up.data has shape [4, 128, 384], but must be [4, 256, 384]",
    ),
    (experts(gate_up=(HALF, GATE_UP)), ValueError, "up.data has shape"),
    (experts(gate_up=(HALF, HALF), layout="interleaved"), ValueError, "gate_up is a pair"),
    (experts(down=om.Weight(DOWN.data, ones(4, 2))), ValueError, "down.scale has shape [4, 2]"),
    (experts(layout="gate-up"), ValueError, "layout is 'gate-up'"),
    (experts(activation="swish"), ValueError, "activation is 'swish'"),
    (experts(activation=om.Activation("silu", limit=-1)), ValueError, "activation.limit is -1"),
    (
        experts(activation=om.Activation("silu", alpha=ones(3))),
        ValueError,
        "activation.alpha has shape [3]",
    ),
    (lambda: om.Activation("silu", clamp="both"), ValueError, "clamp is 'both'"),
    (experts(precision="fp8"), ValueError, "precision is 'fp8'"),
    (experts(first_expert=-1), ValueError, "first_expert is -1"),
    (experts(first_expert=1.0), TypeError, "first_expert is a float"),
    (experts(first_expert=2, num_experts=5), ValueError, "num_experts is 5"),
    (experts(first_expert=2, expert_map=ints(8)), ValueError, "first_expert is 2"),
    (experts(expert_map=ones(8)), TypeError, "expert_map has dtype float32"),
    (experts(batch_invariant=1), TypeError, "batch_invariant is a int"),
    (experts(max_sms=0), ValueError, "max_sms is 0"),
    (lambda: EXPERTS.explain(-1, 2), ValueError, "tokens is -1"),
    (lambda: EXPERTS.workspace_bytes(2**30, 2), ValueError, "tokens is 1073741824"),
    (lambda: EXPERTS.workspace_bytes(2**70, 2), ValueError, "tokens is"),
    (lambda: om.Router(65), ValueError, "top_k is 65"),
    (lambda: om.Router(2, score="tanh"), ValueError, "score is 'tanh'"),
    (lambda: om.Router(2, groups=2, top_groups=3), ValueError, "top_groups is 3"),
    (lambda: om.Router(2, renormalize="no"), TypeError, "renormalize is a str"),
    (lambda: om.Router(2, bias=ones(3))(ones(5, 4)), ValueError, "bias has shape [3]"),
    (lambda: om.Router(2, groups=3)(ones(5, 4)), ValueError, "groups=3 must divide"),
    (lambda: om.Router(3, groups=2)(ones(5, 4)), ValueError, "top_k=3 is more than the 2"),
    (lambda: om.Router(2)(ints(5, 4)), TypeError, "logits has dtype int32"),
    (lambda: om.Router(2)(ones(1, 4097)), ValueError, "1 to 4096 experts"),
    (lambda: om.Router(1)(ones(())), ValueError, "logits has shape []"),
    (lambda: om.quantize(ones(4, 4)), ValueError, "tensor has shape [4, 4]"),
    (lambda: om.quantize(ints(1, 4, 4)), TypeError, "tensor has dtype int32"),
    (lambda: om.quantize(ones(1, 4, 3), "int4"), ValueError, "an even cols"),
    (lambda: om.quantize(ints(1, 4, 4), "bf16"), TypeError, "tensor has dtype int32, but"),
    (lambda: om.quantize(ones(1, 4, 4), "bf16", (1, 4)), ValueError, "bf16 has no scale"),
    (lambda: om.quantize(ones(1, 4, 4), zero_points=True), ValueError, "fp8 weights have no zero"),
    (
        lambda: om.quantize(ones(1, 4, 4), scale_dtype=torch.int32),
        TypeError,
        "scale has dtype int32",
    ),
    (lambda: om.quantize(ones(1, 4, 4), block=(0, 1)), ValueError, "block is (0, 1)"),
    (lambda: om.moe(X, ones(5, 4), EXPERTS, om.Router(2)), TypeError, "router is a Experts"),
    (lambda: om.moe(X, ones(6, 4), om.Router(2), EXPERTS), ValueError, "logits has shape [6, 4]"),
    (lambda: om.moe(X, ones(5, 3), om.Router(2), EXPERTS), ValueError, "at least 4 logits"),
    (
        lambda: om.moe(X, ones(5, 4), om.Router(2), EXPERTS, ids_out=ints(5, 3)),
        ValueError,
        "ids_out has shape [5, 3]",
    ),
]


@pytest.mark.parametrize(
    ("action", "kind", "text"), CONSTRUCTION, ids=[row[2] for row in CONSTRUCTION]
)
def test_construction(action, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        action()


SHARED = zeros(6, 384)

CALLS = [
    ({"x": None}, TypeError, "x is a NoneType"),
    ({"x": X.double()}, TypeError, "x has dtype float64"),
    ({"x": X.to_sparse()}, TypeError, "x has layout torch.sparse_coo"),
    ({"x": ones(5, 383)}, ValueError, "x has shape [5, 383], but must be [..., 384]"),
    ({"x": ones(())}, ValueError, "x has shape []"),
    ({"x": ones(384, 5).T}, ValueError, "x has strides [1, 5]"),
    ({"x": X.to(FP8)}, ValueError, "x_scale is missing"),
    ({"x": X.to(FP8), "x_scale": ones(3, 5)}, ValueError, "x_scale has shape [3, 5]"),
    ({"x_scale": ones(5)}, ValueError, "x_scale was given"),
    ({"ids": [[0, 1]] * 5}, TypeError, "ids is a list"),
    ({"ids": ones(5, 2)}, TypeError, "ids has dtype float32, but must be int32 or int64"),
    ({"ids": ints(5, 2).short()}, TypeError, "ids has dtype torch.int16"),
    ({"ids": ints(4, 2)}, ValueError, "ids has shape [4, 2], but must be [5, 2]"),
    ({"ids": ints(5, 65)}, ValueError, "ids has shape [5, 65]"),
    ({"ids": ints(5, 0)}, ValueError, "ids has shape [5, 0]"),
    ({"weights": ints(5, 2)}, TypeError, "weights has dtype int32"),
    ({"weights": ones(5, 3)}, ValueError, "weights has shape [5, 3]"),
    ({"scale": "2"}, TypeError, "scale is a str"),
    ({"scale": torch.nan}, ValueError, "scale is nan"),
    ({"weight_on": "down"}, ValueError, "weight_on is 'down'"),
    ({"combine": False}, ValueError, "out has shape [5, 384], but must be [5, 2, 384]"),
    ({"combine": False, "add": X, "out": None}, ValueError, "add was given"),
    ({"add": ones(384)}, ValueError, "add has shape [384]"),
    ({"live_tokens": 3}, TypeError, "live_tokens is a int"),
    ({"live_tokens": torch.tensor(3)}, TypeError, "live_tokens has dtype int64"),
    ({"live_tokens": ints(2)}, ValueError, "live_tokens has shape [2]"),
    ({"out": ints(5, 384)}, TypeError, "out has dtype int32"),
    ({"out": zeros(384).expand(5, 384)}, ValueError, "make its elements overlap"),
    ({"out": zeros(5, 384, requires_grad=True)}, ValueError, "out requires a gradient"),
    ({"x": SHARED[:5], "out": SHARED[1:]}, ValueError, "out overlaps x"),
    ({"workspace": zeros(8)}, ValueError, "workspace has 32 bytes"),
    ({"workspace": zeros(1 << 20)[::2]}, ValueError, "must be contiguous"),
]


@pytest.mark.parametrize(("changes", "kind", "text"), CALLS, ids=[row[2] for row in CALLS])
def test_call(changes, kind, text):
    out = torch.full((5, 384), 7.0)
    with pytest.raises(kind, match=re.escape(text)):
        EXPERTS(**{"x": X, "ids": ints(5, 2), "weights": ones(5, 2), "out": out} | changes)
    assert (out == 7).all()


def test_rows_that_are_unevenly_spaced():
    with pytest.raises(ValueError, match=r"x has shape .* do not space the rows evenly"):
        EXPERTS(ones(2, 3, 384)[:, :2], ints(2, 2, 1), ones(2, 2, 1))


def test_a_workspace_that_overlaps_the_input():
    memory = zeros(1 << 20)
    with pytest.raises(ValueError, match="workspace overlaps x"):
        EXPERTS(memory[:1920].view(5, 384), ints(5, 2), ones(5, 2), workspace=memory)


def test_an_unknown_isa(monkeypatch):
    monkeypatch.setenv("OCTOMOE_CPU_ISA", "sse")
    with pytest.raises(ValueError, match='OCTOMOE_CPU_ISA is "sse"'):
        EXPERTS(X, ints(5, 2), ones(5, 2))


@pytest.mark.parametrize("name", ["x", "ids", "weights", "add", "out", "workspace"])
def test_a_tensor_on_another_device(cuda, name):
    case = make_case(Backend(cuda, "auto"))
    tensors = {
        "x": case.x,
        "ids": case.ids,
        "weights": case.weights,
        "add": case.x.clone(),
        "out": case.x.clone(),
    }
    tensors["workspace"] = zeros(1 << 20, device=cuda)
    tensors[name] = tensors[name].cpu()
    with pytest.raises(ValueError, match=f"{name} is on cpu, but must be on cuda:0"):
        case.experts(**tensors)
