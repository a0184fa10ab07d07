"""A Layer's own GPU kernels: the router's product, and the block in three launches."""

import pytest
import torch

import model
import octomoe as om
from cases import make_case, row_errors
from conftest import Backend
from octomoe import _block
from octomoe._nests import map_tensors

FORMATS = {
    "bf16": {"format": "bf16"},
    "fp16": {"format": "fp16"},
    "fp8": {},
    "fp8_by_channel": {"scales": "channel", "scale_dtype": torch.bfloat16},
    "mxfp8": {"scales": (1, 32), "scale_dtype": torch.uint8},
    "int8": {"format": "int8", "scales": (1, 64), "scale_dtype": torch.float16},
    "uint8": {"format": "uint8", "scales": (1, 128)},
    "int4": {"format": "int4", "scales": (1, 32), "scale_dtype": torch.bfloat16},
    "int4_zeros": {"format": "int4", "scales": (1, 64), "zero": "each"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}
FUSED = [
    *((name, name) for name in ("bf16", "fp8", "int8", "uint8", "int4", "mxfp4", "nvfp4")),
    ("int4", "bf16"),
    ("int4_zeros", "bf16"),
    ("mxfp4", "fp8"),
    ("nvfp4", "fp8_by_channel"),
    ("mxfp8", "bf16"),
    ("fp8", "bf16"),
    ("bf16", "fp8"),
]
IN_STEPS = [
    ("fp8", "mxfp8"),
    ("fp8", "int4"),
    ("int4_zeros", "int4_zeros"),
    ("fp8", "fp16"),
    ("fp16", "bf16"),
]


def make_layer(routed="fp8", shared="fp8", *, hidden=608, width=352, top_k=3, gated=True, **kind):
    def experts(name, count, intermediate):
        sizes = {"experts": count, "top_k": 1, "hidden": hidden, "intermediate": intermediate}
        return make_case(Backend("cuda", "a16"), **sizes, **kind, **FORMATS[name]).experts

    rows = torch.randn(25, hidden, device="cuda") / hidden**0.5
    one = experts(shared, 1, width)
    # One expert gets strided scales, which NVFP4's kernels do not take.
    one = map_tensors(one, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
    return om.Layer(
        rows[1:],
        om.Router(top_k),
        experts(routed, 24, 128),
        router_bias=torch.randn(24, device="cuda"),
        shared=one,
        shared_gate=rows[0] if gated else None,
        shared_scale=1.5,
    )


def tokens_for(layer, count):
    return torch.randn(count, layer.router_weight.shape[1], dtype=torch.bfloat16, device="cuda")


def assert_block_right(layer, x):
    logits = x.double() @ layer.router_weight.double().T + layer.router_bias
    ids, weights = layer.route(x)
    expected_ids, expected_weights = model.routing(layer.router, logits)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-4, atol=0)
    factors = torch.full_like(weights[:, :1], layer.shared_scale)
    if layer.shared_gate is not None:
        factors *= (x.float() @ layer.shared_gate).sigmoid()[:, None]
    expected = model.layer(layer.experts, x, ids, weights)
    expected += model.layer(layer.shared, x, 0 * ids[:, :1], factors)
    assert row_errors(layer(x), expected).max() < 0.01


def launches(call):
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        call()
    runtime = pytest.importorskip("cuda.bindings.runtime", reason="cuda-bindings counts the nodes")
    return runtime.cudaGraphGetNodes(graph.raw_cuda_graph())[2]


@pytest.mark.parametrize("tokens", [1, 3, 9, 16, 17])
@pytest.mark.parametrize(("routed", "shared"), FUSED + IN_STEPS)
def test_any_two_formats(cuda, routed, shared, tokens):
    layer = make_layer(routed, shared, gated=tokens != 3, bias=tokens != 9)
    assert_block_right(layer, tokens_for(layer, tokens))


@pytest.mark.parametrize(("routed", "shared"), FUSED)
def test_a_graph_of_a_few_tokens_has_three_launches(cuda, routed, shared):
    layer = make_layer(routed, shared)
    x = tokens_for(layer, 16)
    assert launches(lambda: layer(x)) == 3
    layer.shared, layer.shared_gate = None, None
    assert launches(lambda: layer(x)) == 3


@pytest.mark.parametrize("routed", ["fp8", "mxfp4"])
@pytest.mark.parametrize(
    "options",
    [
        {"hidden": 7168, "width": 256},
        {"hidden": 128, "width": 5632, "top_k": 1},
        {"hidden": 2880, "width": 16, "layout": "interleaved"},
        {"layout": "ungated", "activation": "relu2"},
        {"activation": om.Activation("silu", alpha=1.702, beta=1, limit=1)},
    ],
    ids=["deep", "wide", "narrow", "ungated", "clamped"],
)
def test_shapes_and_activations(cuda, routed, options):
    layer = make_layer(routed, "fp8_by_channel", **options)
    for tokens in (1, 2, 5, 11):
        assert_block_right(layer, tokens_for(layer, tokens))


def test_nan_stays_in_its_token(cuda):
    layer = make_layer()
    x = tokens_for(layer, 6)
    expected = layer(x)
    x[2, 5] = torch.nan
    result = layer(x)
    assert result[2].isnan().all()
    assert row_errors(result[[0, 1, 3, 4, 5]], expected[[0, 1, 3, 4, 5]]).max() < 0.005


@pytest.mark.parametrize("tokens", [0, 4, 40])
def test_any_view_of_x_compiled_or_not(cuda, tokens):
    layer = make_layer()
    x = tokens_for(layer, tokens)
    expected = layer(x)
    assert torch.equal(layer(x.unflatten(0, (2, tokens // 2))).flatten(0, 1), expected)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), expected)
    unaligned = torch.cat([x[:, :1], x], 1)[:, 1:]
    assert torch.equal(layer.route(unaligned)[1], layer.route(x)[1])
    torch.testing.assert_close(layer(unaligned), expected, rtol=0.02, atol=0.02)
    with pytest.raises(RuntimeError, match="inference only"):
        layer(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("routed", ["fp8", "bf16", "int4"])
def test_chained_blocks_in_a_graph(cuda, routed):
    """Down reads the routing, and overwrites the shared expert's sums, while gate_up still runs."""
    layers = [
        make_layer(routed, hidden=2048, activation=om.Activation("silu", limit=1)) for _ in range(3)
    ]
    x = tokens_for(layers[0], 2)

    def chain(wait):
        result = x
        for layer in layers * 8:
            result = layer(result)
            wait()
        return result

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("experts", "hidden"), [(256, 7168), (61, 2888), (1, 8)])
def test_logits_in_every_form_of_tile(cuda, experts, hidden, dtype):
    x = torch.randn(4099, hidden, dtype=torch.bfloat16, device=cuda)
    weight, bias = torch.randn(experts, hidden, device=cuda), torch.randn(experts, device=cuda)
    weight[::2] = weight[::2].bfloat16()  # Such rows need only one of a float's three terms.
    weight[:16] = weight[:16].bfloat16()
    weight = (weight / 2 ** (hidden.bit_length() // 2)).to(dtype)
    expected = x.double() @ weight.double().T + bias
    whole = _block.logits(x, weight, bias, invariant=True)
    for count in (1, 2, 3, 9, 70, 300, 4099):
        assert torch.equal(_block.logits(x[-count:], weight, bias, invariant=True), whole[-count:])
        # TF32 would be off by ten times as much.
        for result in (whole[-count:], _block.logits(x[-count:], weight, bias, invariant=False)):
            assert (result - expected[-count:]).abs().max() < 4e-5
