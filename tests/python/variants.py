"""One entry for each way of describing a layer or calling it. The shared tests run them all."""

from functools import partial

import torch

import model
import octomoe as om
from cases import make_case
from model import FP8

VARIANTS = {}


def variant(make):
    VARIANTS[make.__name__] = make
    return make


def _described(name, **description):
    VARIANTS[name] = partial(make_case, **description)


for _layout in ("gate_up", "up_gate", "interleaved", "ungated"):
    for _scales in ((128, 128), "channel", "tensor", "halves"):
        if (_layout, _scales) != ("ungated", "halves"):
            _name = _scales if isinstance(_scales, str) else "block"
            _described(f"{_layout}_{_name}", layout=_layout, scales=_scales, intermediate=384)
    _described(f"{_layout}_biases", layout=_layout, bias=True, hidden=320, intermediate=192)
for _kind in ("gelu", "gelu_tanh", "relu2"):
    _described(_kind, activation=_kind)
    _described(f"ungated_{_kind}", activation=_kind, layout="ungated")
for _dtype in (torch.bfloat16, torch.float16, torch.uint8, torch.float8_e8m0fnu):
    _described(f"scales_{_dtype}", scale_dtype=_dtype, experts=5, hidden=384)
    _described(f"channel_scales_{_dtype}", scale_dtype=_dtype, scales="channel")
for _block in ((1, 128), (64, 256), (32, 32), (5, 7)):
    _described(f"block_{_block[0]}x{_block[1]}", scales=_block, hidden=512)
for _hidden, _intermediate in ((96, 96), (2880, 176), (130, 67), (1040, 1168), (7168, 128)):
    _described(f"size_{_hidden}x{_intermediate}", hidden=_hidden, intermediate=_intermediate)
for _format in ("bf16", "fp16", "fp32", "int8", "uint8", "int4", "mxfp4", "nvfp4"):
    _described(_format, format=_format)
    _described(
        f"{_format}_ragged",
        format=_format,
        scales="channel",
        layout="interleaved",
        bias=True,
        hidden=1094,
        intermediate=70,
        row_padding=3,
    )
    _described(
        f"{_format}_shard",
        format=_format,
        pair=True,
        intermediate=192,
        shard_offset=0 if _format.endswith("fp4") else 64,
    )
for _group in (32, 64, 128):
    _described(
        f"int4_group_{_group}", format="int4", scales=(1, _group), scale_dtype=torch.bfloat16
    )
for _layout in ("gate_up", "up_gate", "interleaved"):
    for _name, _scales in {"group": (1, 32), "channel": "channel"}.items():
        _described(
            f"int4_{_layout}_packed_zeros_by_{_name}",
            format="int4",
            zero="packed",
            scales=_scales,
            layout=_layout,
            hidden=96,
            intermediate=70,
        )
    for _name, _scales in {"block": (48, 6), "tensor": "tensor", "halves": "halves"}.items():
        _described(
            f"uint8_{_layout}_zeros_by_{_name}",
            format="uint8",
            zero="each",
            scales=_scales,
            layout=_layout,
            hidden=100,
            intermediate=70,
        )
for _layout in ("gate_up", "up_gate", "interleaved"):
    _described(
        f"nvfp4_{_layout}_halves", format="nvfp4", scales="halves", layout=_layout, bias=True
    )
_described("nvfp4_ungated", format="nvfp4", layout="ungated", activation="relu2")
for _intermediate in (384, 48, 16):  # Rows of 24, 3 and 1 scales.
    _described(f"nvfp4_{_intermediate}", format="nvfp4", intermediate=_intermediate, hidden=1168)
_described("nvfp4_strided_scales", format="nvfp4", experts=5, hidden=1168)
_described("narrow_with_terms", scales="channel", bias=True, hidden=1920, intermediate=128)
_described("fp32_throughout", format="fp32", dtype=torch.float32, hidden=2050, bias=True)
_described("x_fp16", dtype=torch.float16)
_described("fp16_throughout", format="fp16", dtype=torch.float16, hidden=1040, bias=True)
_described("x_fp32", dtype=torch.float32)
_described("pair", pair=True, bias=True)
_described("shard_in_mid_block", pair=True, intermediate=192, shard_offset=64)
_described("shard_with_biases", pair=True, intermediate=96, shard_offset=96, bias=True)
_described("padded_rows", row_padding=128)
_described("unaligned_rows", row_padding=3)
_described("one_expert", experts=1, top_k=1)
_described("top_k_40", experts=48, top_k=40, hidden=128, intermediate=128)
_described(
    "gpt_oss",
    layout="interleaved",
    bias=True,
    activation=om.Activation("silu", alpha=1.702, beta=1, limit=1),
)
_described("clamped_output", activation=om.Activation("silu", limit=0.5, clamp="output"))
SITU = om.Activation("situ", gate_cap=0.75, up_cap=1.5)  # Small enough to matter.
for _format in ("fp8", "bf16", "mxfp4"):
    _described(f"situ_{_format}", format=_format, activation=SITU)
_described("situ_uncapped_up", activation=om.Activation("situ", gate_cap=0.75), bias=True)
_described(
    "situ_clamped", activation=om.Activation("situ", gate_cap=1, up_cap=0.5, limit=0.75, beta=1)
)
_described("capped_relu2", layout="ungated", activation=om.Activation("relu2", gate_cap=1.25))


@variant
def activation_per_expert(backend, tokens):
    alpha, beta, limit = torch.rand(4, 3, device=backend.device).T + 0.5
    activation = om.Activation("silu", alpha=alpha, beta=beta.bfloat16(), limit=limit)
    return make_case(backend, tokens=tokens, activation=activation)


@variant
def gate_and_up_scaled_differently(backend, tokens):
    case = make_case(backend, tokens=tokens, pair=True)
    other = make_case(
        backend, pair=True, scales="channel", scale_dtype=torch.bfloat16, row_padding=16
    )
    case.change_experts(gate_up=(case.experts.gate_up[0], other.experts.gate_up[1]))
    return case


@variant
def each_matrix_in_its_own_format(backend, tokens):
    case, gate, down = (
        make_case(backend, tokens=tokens, pair=True, format=format)
        for format in ("fp8", "mxfp4", "bf16")
    )
    case.change_experts(
        gate_up=(gate.experts.gate_up[0], case.experts.gate_up[1]), down=down.experts.down
    )
    return case


@variant
def nvfp4_beside_other_formats(backend, tokens):
    case, other = (
        make_case(backend, tokens=tokens, pair=True, format=format) for format in ("nvfp4", "int4")
    )
    case.change_experts(gate_up=(other.experts.gate_up[0], case.experts.gate_up[1]))
    return case


def _in_two_formats(backend, tokens, *, first, second):
    case = make_case(backend, tokens=tokens, format=first, dtype=torch.float16)
    case.change_experts(down=make_case(backend, format=second).experts.down)
    return case


for _first, _second in (("fp16", "fp8"), ("fp8", "fp16")):
    VARIANTS[f"{_first}_then_{_second}"] = partial(_in_two_formats, first=_first, second=_second)


@variant
def first_expert(backend, tokens):
    case = make_case(backend, tokens=tokens, total=10, top_k=3, bias=True)
    case.change_experts(first_expert=4, num_experts=10)
    return case


@variant
def expert_map(backend, tokens):
    case = make_case(backend, tokens=tokens, total=7, top_k=3)
    case.change_experts(expert_map=torch.tensor([3, -1, 0, 99, 1, -7, 2], device=backend.device))
    case.ids[0] = torch.tensor([7, -1, 2**31 - 1])
    return case


@variant
def skipped_and_repeated_ids(backend, tokens):
    case = make_case(backend, tokens=tokens, top_k=4, bias=True)
    case.ids = torch.randint(-1, 5, case.ids.shape, device=backend.device)
    case.ids[0] = torch.tensor([2**32 + 1, -(2**63), 4, -1])
    case.ids[1] = 2
    case.weights[0] = torch.nan
    return case


@variant
def strided_inputs(backend, tokens):
    case = make_case(backend, tokens=tokens)
    case.x = torch.cat([case.x[:, :3], case.x], dim=1)[:, 3:]
    case.ids = case.ids.T.contiguous().T
    case.weights = case.weights.bfloat16().repeat_interleave(2, dim=1)[:, ::2]
    return case


def _on_few_sms(backend, tokens, *, max_sms):
    case = make_case(backend, tokens=tokens, hidden=1280, intermediate=384)
    case.change_experts(max_sms=max_sms)
    return case


for _sms in (1, 3):
    VARIANTS[f"max_sms_{_sms}"] = partial(_on_few_sms, max_sms=_sms)


def _prequantized(backend, tokens, *, per, hidden=384, **description):
    case = make_case(backend, tokens=tokens, hidden=hidden, **description)
    if per == "block":
        case.x, scale = model.quantize_rows(case.x)
        scale = scale.T.contiguous().T
    else:
        case.x = (case.x * 16).to(FP8)
        scale = (torch.rand((tokens,) if per == "token" else (), device=backend.device) + 1) / 24
    case.options["x_scale"] = scale if hidden % 128 == 0 else scale.bfloat16()
    return case


for _per in ("tensor", "token", "block"):
    VARIANTS[f"x_fp8_per_{_per}"] = partial(_prequantized, per=_per)
    VARIANTS[f"x_fp8_per_{_per}_ragged"] = partial(_prequantized, per=_per, hidden=176)
for _format in ("int8", "fp16", "int4", "mxfp4", "nvfp4"):
    VARIANTS[f"x_fp8_with_{_format}_weights"] = partial(_prequantized, per="block", format=_format)


def _called(backend, tokens, *, live=None, with_add=False, hidden=256, intermediate=256, **options):
    case = make_case(
        backend, tokens=tokens, total=5, bias=True, hidden=hidden, intermediate=intermediate
    )
    if live is not None:
        options["live_tokens"] = torch.tensor(
            int(live * tokens), dtype=torch.int32, device=backend.device
        )
    if with_add:
        options["add"] = torch.randn_like(case.x, dtype=torch.float32)
    case.options = options
    return case


@variant
def nvfp4_weight_on_input(backend, tokens):
    case = make_case(backend, tokens=tokens, format="nvfp4", scales="halves", bias=True)
    case.options = {"weight_on": "input", "combine": False}
    return case


for _name, _options in {
    "weight_on_input": {"weight_on": "input"},
    "weight_on_gate_up": {"weight_on": "gate_up"},
    "scale_and_add": {"scale": 2.5, "with_add": True},
    "no_combine": {"combine": False, "scale": -0.5},
    "no_combine_live": {"combine": False, "live": 0.7},
    "live_tokens": {"live": 0.7, "with_add": True},
    "live_tokens_negative": {"live": -1, "with_add": True},
    "live_tokens_too_many": {"live": 9},
}.items():
    VARIANTS[_name] = partial(_called, **_options)
