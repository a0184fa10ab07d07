"""Random layers and calls, and the comparison that the shared tests use."""

import dataclasses
from dataclasses import dataclass, field

import pytest
import torch

import model
import octomoe as om
from model import FOUR_BIT, FP8

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
A8_FORMATS = ("fp8", "int8", "int4", "mxfp4")


def random_codes(format, shape, device):
    """Also gives their standard deviation."""
    if format == "fp8":
        return (16 * torch.randn(shape, device=device)).to(FP8), 16
    codes = torch.randint(0, 256, shape, dtype=torch.uint8, device=device)
    deviation = {"int4": 4.6, "mxfp4": 2.9, "nvfp4": 2.9}.get(format, 74)
    return codes.view(torch.int8) if format == "int8" else codes, deviation


def random_zeros(format, zero, shape, device):
    middle = 8 if format == "int4" else 128
    zeros = torch.randint(middle - 3, middle + 3, shape, dtype=torch.uint8, device=device)
    zeros = zeros[:, 0::2] | zeros[:, 1::2] << 4 if zero == "packed" else zeros
    return zeros.transpose(0, -1).contiguous().transpose(0, -1) if len(zeros) % 2 else zeros


def random_weight(
    experts,
    rows,
    cols,
    device,
    *,
    format="fp8",
    zero=None,
    scales=(128, 128),
    scale_dtype=torch.float32,
    bias=False,
    offset=(0, 0),
    row_padding=0,
):
    """Values of about unit variance over a row. Neighbouring scales differ widely, and some are
    negative, so that a kernel that takes the wrong one is far off."""
    bias = torch.randn(experts, rows, device=device).bfloat16() / 2 if bias else None
    elements = cols // 2 if format in FOUR_BIT else cols
    padded = (experts, rows, elements + row_padding)
    if format in FLOATS:
        data = (torch.randn(padded, device=device) / cols**0.5).to(FLOATS[format])
        return om.Weight(data[..., :cols], bias=bias)
    if format == "mxfp4":
        scales, scale_dtype = (1, 32), torch.uint8
    halves = [2] if scales == "halves" else []
    if format == "nvfp4":
        scales, scale_dtype = (1, 16), FP8
    data, deviation = random_codes(format, padded, device)
    block = scales if isinstance(scales, tuple) else None
    if block:
        grid = [
            -(-(start + size) // step)
            for start, size, step in zip(offset, (rows, cols), block, strict=True)
        ]
    else:
        grid = {"tensor": [], "halves": [2], "channel": [rows, 1]}[scales]
    scale = 2 ** (2 * torch.rand(experts, *grid, device=device) - 1) / (deviation * cols**0.5)
    global_scale = None
    if format == "nvfp4":
        global_scale = 2 ** (2 * torch.rand(experts, *halves, device=device) - 1)
        global_scale, scale = global_scale * scale.mean() / 50, 50 * scale / scale.mean()
    if scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
        scale = (scale.log2().round() + 127).to(torch.uint8).view(scale_dtype)
    else:
        scale = (scale * torch.where(torch.rand_like(scale) < 0.3, -1, 1)).to(scale_dtype)
    if block and experts % 2:  # Scales may have any strides.
        scale = scale.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    zeros = random_zeros(format, zero, scale.shape, device) if zero else None
    options = {"block": block, "zero": zeros, "bias": bias, "format": format, "offset": offset}
    return om.Weight(
        data[..., :elements], scale, blocked_whole=True, global_scale=global_scale, **options
    )


@dataclass
class Case:
    experts: om.Experts
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    options: dict = field(default_factory=dict)

    @property
    def a8(self):
        return self.experts.explain(*self.ids.shape).precision == "a8"

    def change_experts(self, **changes):
        self.experts = dataclasses.replace(self.experts, **changes)

    def run(self, **options):
        """Calls the layer with NaN in its scratch and its output."""
        options = self.options | options
        size = self.experts.workspace_bytes(*self.ids.shape)
        scratch = torch.full((size + 1,), 0xFF, dtype=torch.uint8, device=self.x.device)[1:]
        shape = self.x.shape if options.get("combine", True) else (*self.ids.shape, self.x.shape[1])
        dtype = torch.bfloat16 if self.x.dtype == FP8 else self.x.dtype
        out = torch.full(shape, torch.nan, dtype=dtype, device=self.x.device)
        return self.experts(
            self.x, self.ids, self.weights, **{"out": out, "workspace": scratch} | options
        )

    def reference(self):
        return om.reference(self.experts, self.x, self.ids, self.weights, **self.options)

    def model(self, *, a8=False):
        rounding = {}
        if a8:
            plan = self.experts.explain(*self.ids.shape)
            rounding = {
                "in_bf16": plan.kernel.endswith("bf16"),
                "bf16_scales": self.experts.down.format == "int4" and "are BF16" in plan.reason,
            }
        inputs = (self.x, self.ids, self.weights)
        return model.layer(self.experts, *inputs, a8=a8, **rounding, **self.options)


def make_case(
    backend,
    *,
    tokens=5,
    experts=4,
    top_k=2,
    hidden=256,
    intermediate=256,
    layout="gate_up",
    pair=False,
    total=None,
    dtype=torch.bfloat16,
    shard_offset=0,
    activation="silu",
    **weight_options,
):
    device, format = backend.device, weight_options.get("format", "fp8")
    if backend.precision == "a8" and format not in A8_FORMATS:
        pytest.skip(f"a8 takes no {format} weights")

    def weight(rows, cols, offset, **overrides):
        return random_weight(
            experts, rows, cols, device, offset=offset, **weight_options | overrides
        )

    if pair:
        first = tuple(weight(intermediate, hidden, (shard_offset, 0)) for _ in range(2))
    else:
        first = weight(intermediate * (1 if layout == "ungated" else 2), hidden, (0, 0))
    overrides = {"scales": "tensor"} if weight_options.get("scales") == "halves" else {}
    down = weight(hidden, intermediate, (0, shard_offset), **overrides)
    layer = om.Experts(
        first, down, layout=layout, activation=activation, precision=backend.precision
    )
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    ids = torch.rand(tokens, total or experts, device=device).topk(top_k).indices.int()
    return Case(layer, x, ids, torch.rand(tokens, top_k, device=device) + 0.25)


def unscaled(values, **options):
    return om.Weight(values.to(FP8), values.new_ones(len(values)), **options)


def one_activation(backend, gate, up, layout="gate_up", activation="silu"):
    """The output of a layer that computes act(gate, up) and nothing else."""
    rows = {"gate_up": (0, 128), "up_gate": (128, 0), "interleaved": (0, 1)}[layout]
    gate_up = torch.zeros(1, 256, 128, device=backend.device)
    gate_up[0, rows, 0] = gate_up.new_tensor([gate, up])
    identity = torch.eye(128, device=backend.device)
    experts = om.Experts(
        unscaled(gate_up),
        unscaled(identity[None]),
        layout=layout,
        activation=activation,
        precision=backend.precision,
    )
    ids = torch.zeros(1, 1, dtype=torch.int64, device=backend.device)
    return experts(identity[:1], ids, identity[:1, :1])[0, 0].item()


def row_errors(result, expected):
    """Relative L2 error in each row: 0 for a row that is zero in both."""
    difference = (result.to(expected.device).double() - expected).norm(dim=-1)
    return torch.where(difference == 0, 0, difference / expected.norm(dim=-1)).flatten()


def overall_error(result, expected):
    return float(row_errors(result.flatten(), expected.flatten()))


def assert_right(case, result=None):
    """Compares row by row with the model, which quantises wherever the kernel does.

    a16 has its promised 1%, and FP32 throughout its 1e-5. With a8, a difference of a few 2^-9
    before an activation is quantised moves a few percent of the codes by one step of 6 to 12%. That
    is up to 2% overall, and as much as one step in a row that a single large activation dominates.
    A kernel that did not quantise, or did so elsewhere, would be off by 4% overall.
    """
    result = case.run() if result is None else result
    expected = case.model(a8=case.a8)
    assert result.shape == expected.shape
    errors = row_errors(result, expected)
    first = case.experts.gate_up
    weights = (
        (*first, case.experts.down) if isinstance(first, tuple) else (first, case.experts.down)
    )
    in_fp32 = {weight.format for weight in weights} == {"fp32"} and result.dtype == torch.float32
    assert errors.max() < (0.12 if case.a8 else 1e-5 if in_fp32 else 0.01), (
        f"row {errors.argmax()} of {len(errors)}"
    )
    assert overall_error(result, expected) < (0.025 if case.a8 else 0.01)


def replayed(call):
    """A function that replays `call` from one CUDA graph, and gives its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay():
        graph.replay()
        return result.clone()

    return replay
