"""What only a GPU has: the planner's choices, graphs and streams, and the full-size layers."""

import dataclasses

import pytest
import torch

import octomoe as om
from cases import Case, assert_right, make_case, overall_error, row_errors
from conftest import Backend
from octomoe._tuning import Entry
from octomoe.bench import data
from octomoe.bench.shapes import SHAPES
from variants import VARIANTS

ONE_FOR_EACH_PIPELINE = pytest.mark.parametrize("tokens", [2, 600])
#: The kernel for aligned weights and more rows than the decode kernels take.
WORKHORSES = {"sm90": "sm90_wgmma", "sm80": "sm80_mma"}


@pytest.fixture(params=WORKHORSES)
def isa(request, monkeypatch):
    monkeypatch.setenv("OCTOMOE_GPU_ISA", request.param)
    return request.param


@pytest.mark.parametrize(
    ("precision", "tokens", "description", "expected"),
    [
        ("auto", 1, {}, ("decode_mma", "a16")),
        ("auto", 16, {"experts": 8}, ("decode_mma", "a16")),
        ("auto", 17, {"experts": 8}, ("sm90_wgmma", "a8")),
        ("auto", 4096, {}, ("sm90_wgmma", "a8")),
        ("a8", 1, {}, ("sm90_wgmma", "a8")),
        ("a16", 4096, {}, ("sm90_wgmma", "a16")),
        ("auto", 1, {"hidden": 2880, "intermediate": 176}, ("decode_mma", "a16")),
        (
            "auto",
            4096,
            {"hidden": 2880, "intermediate": 192, "layout": "interleaved"},
            ("sm90_wgmma", "a8"),
        ),
        ("auto", 4096, {"hidden": 130}, ("general_mma", "a16")),
        ("a8", 4096, {"scales": (1, 32)}, ("sm90_wgmma", "a8")),
        ("a8", 4096, {"format": "int8", "scales": (1, 128)}, ("general_fp32", "a8")),
        ("auto", 4096, {"scales": (1, 128)}, ("sm90_wgmma", "a16")),
        ("auto", 4096, {"format": "int8"}, ("sm90_wgmma", "a8")),
        ("auto", 1, {"format": "mxfp4", "hidden": 2880}, ("decode_mma", "a16")),
        ("auto", 4096, {"format": "mxfp4", "hidden": 2880}, ("sm90_wgmma", "a16")),
        ("fast", 4096, {"format": "mxfp4", "hidden": 2880}, ("sm90_wgmma", "a8")),
        ("auto", 1, {"format": "nvfp4"}, ("decode_mma", "a16")),
        ("fast", 4096, {"format": "nvfp4"}, ("sm90_wgmma", "a16")),
        ("auto", 1, {"format": "fp32"}, ("general_fp32", "a16")),
    ],
)
def test_explain_names_the_kernel(cuda, precision, tokens, description, expected):
    plan = make_case(Backend(cuda, precision), **description).experts.explain(tokens, 2)
    assert (plan.kernel, plan.precision) == expected


@ONE_FOR_EACH_PIPELINE
def test_a_graph_replays_with_new_values(cuda, isa, tokens):
    case, other = (make_case(Backend(cuda, "auto"), tokens=tokens) for _ in range(2))
    router, logits = om.Router(2), torch.randn(tokens, 4, device=cuda)
    live = torch.tensor(tokens, dtype=torch.int32, device=cuda)

    def two_layers():
        hidden = om.moe(case.x, logits, router, case.experts, live_tokens=live)
        return om.moe(hidden, hidden[:, :4], router, case.experts, add=hidden)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = two_layers()
    for _ in range(3):
        make_case(Backend(cuda, "auto"), tokens=4096).run()
        case.x.normal_()
        logits.normal_()
        live.sub_(1)
        case.experts.down.data.copy_(
            other.experts.down.data.view(torch.uint8).roll(1, dims=0).view(torch.float8_e4m3fn)
        )
        graph.replay()
        assert torch.equal(result, two_layers())


@ONE_FOR_EACH_PIPELINE
def test_chained_calls_see_each_others_results(cuda, isa, tokens):
    """A kernel may start before the one ahead of it ends, and all share one workspace and one x."""
    case = make_case(
        Backend(cuda, "auto"), tokens=tokens, hidden=2048, activation=om.Activation("silu", limit=1)
    )
    scratch = torch.empty(case.experts.workspace_bytes(tokens, 2), dtype=torch.uint8, device=cuda)
    x = case.x.clone()

    def step():
        om.moe(x, x[:, :4].clone(), om.Router(2), case.experts, add=x, out=x, workspace=scratch)
        case.experts(x, case.ids, case.weights, out=x, workspace=scratch)

    for _ in range(10):
        step()
        torch.cuda.synchronize()
    expected = x.clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            step()
    x.copy_(case.x)
    graph.replay()
    assert expected.isfinite().all()
    assert torch.equal(x, expected)


@pytest.mark.parametrize("name", VARIANTS)
def test_decode_with_many_rows(cuda, isa, name):
    """Only a tuning file asks for this, but skewed routing also gives an expert many groups."""
    case = VARIANTS[name](Backend(cuda, "a16"), tokens=270)
    case.experts = case.experts._with_tuning(Entry(1, case.ids.shape[1], decode=True))
    if case.experts.explain(*case.ids.shape).kernel == "decode_mma":
        assert_right(case)
    else:
        pytest.skip("the decode kernels do not take this layer")


FAST_FORMATS = {
    "bf16": {"format": "bf16"},
    "fp16": {"format": "fp16"},
    "fp8": {"scales": (32, 32)},
    "int8": {"format": "int8", "scales": "channel"},
    "uint8": {"format": "uint8", "scales": (1, 128), "zero": "each", "scale_dtype": torch.float16},
    "uint8_group_32": {"format": "uint8", "scales": (1, 32), "zero": "each"},
    "int4": {"format": "int4", "scales": (1, 32), "scale_dtype": torch.bfloat16},
    "int4_zeros": {"format": "int4", "scales": (1, 64), "zero": "each"},
    "int4_packed_zeros": {"format": "int4", "scales": (1, 32), "zero": "packed"},
    "int4_group_128": {"format": "int4", "scales": (1, 128), "scale_dtype": torch.bfloat16},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
}
#: With a8, the first three have 8-bit products. The others round the activations and use BF16.
A8_NAMES = ["int8", "int4_group_128", "mxfp4", "fp8", "int4", "int4_packed_zeros"]
FAST_PATHS = pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "a16") for name in FAST_FORMATS), *((name, "a8") for name in A8_NAMES)],
)


EVERY_LAYOUT = pytest.mark.parametrize("layout", ["up_gate", "interleaved", "ungated"])
EVERY_TILE = pytest.mark.parametrize(
    "counts",
    [
        (1, 0, 2),
        (1, 1, 1, 7, 0, 0),
        # The mean decides the size of the stages. An odd number of experts get strided scales.
        (1, 9, 17, 33, 49, 65, 81, 97, 129),
        (1, 9, 17, 33, 49, 65, 81, 97, 129, 0),
        (1, 9, 17, 33, 49, 65, 81, 97, 129, *[0] * 15),
    ],
    ids=lambda counts: f"{sum(counts)}_rows_of_{len(counts)}_experts",
)


def case_with_rows(backend, name, layout, counts):
    ids = torch.repeat_interleave(torch.tensor(counts))
    sizes = {"tokens": len(ids), "experts": len(counts), "hidden": 608, "intermediate": 352}
    case = make_case(backend, top_k=1, layout=layout, bias=True, **sizes, **FAST_FORMATS[name])
    case.ids = ids[torch.randperm(len(ids)), None].to(backend.device)
    return case


@EVERY_LAYOUT
@FAST_PATHS
@EVERY_TILE
def test_every_tile_of_every_format(cuda, name, precision, layout, counts):
    case = case_with_rows(Backend(cuda, precision), name, layout, counts)
    expected = "decode_mma" if sum(counts) <= 10 and precision == "a16" else "sm90_wgmma"
    if name == "nvfp4" and len(counts) % 2:
        expected = "general_mma"  # The others need a lane's two scales to be neighbours.
    assert case.experts.explain(sum(counts), 1).kernel == expected
    assert_right(case)


@EVERY_LAYOUT
@pytest.mark.parametrize("name", FAST_FORMATS)
@EVERY_TILE
def test_every_tile_on_sm80(cuda, monkeypatch, name, layout, counts):
    monkeypatch.setenv("OCTOMOE_GPU_ISA", "sm80")
    case = case_with_rows(Backend(cuda, "a16"), name, layout, counts)
    expected = (
        "decode_mma" if sum(counts) <= 10 else "general_mma" if name == "fp16" else "sm80_mma"
    )
    if name == "nvfp4" and len(counts) % 2:
        expected = "general_mma"
    assert case.experts.explain(sum(counts), 1).kernel == expected
    assert_right(case)


@pytest.mark.parametrize("tokens", [1, 3, 16, 64, 512])
@pytest.mark.parametrize("name", FAST_FORMATS)
def test_decode_fits_99_kb_on_sm80(cuda, monkeypatch, name, tokens):
    """The more slots, the fewer warps have room for a ring. A launch that took more would fail."""
    monkeypatch.setenv("OCTOMOE_GPU_ISA", "sm80")
    sizes = {"experts": 16, "top_k": 4, "hidden": 2304, "intermediate": 1024}
    case = make_case(Backend(cuda, "a16"), tokens=tokens, **sizes, **FAST_FORMATS[name])
    case.experts = case.experts._with_tuning(Entry(1, 4, decode=True))
    assert case.experts.explain(tokens, 4).kernel == "decode_mma"
    assert_right(case)


@pytest.mark.parametrize("tokens", [40, 100, 400])
@pytest.mark.parametrize("name", ["bf16", "fp8", "int4_packed_zeros", "mxfp4", "nvfp4"])
def test_one_ring_through_every_tile_on_sm80(cuda, monkeypatch, name, tokens):
    """One block takes all the items, and those of down are a single step each."""
    monkeypatch.setenv("OCTOMOE_GPU_ISA", "sm80")
    sizes = {"experts": 10, "hidden": 1056, "intermediate": 32}
    case = make_case(Backend(cuda, "a16"), tokens=tokens, **sizes, **FAST_FORMATS[name])
    result = case.run()
    case.change_experts(max_sms=1)
    assert case.experts.explain(tokens, 2).kernel == "sm80_mma"
    assert torch.equal(case.run(), result)
    assert_right(case, result)


@FAST_PATHS
def test_every_format_with_every_choice_made(cuda, name, precision):
    case = make_case(
        Backend(cuda, precision), tokens=500, hidden=1312, intermediate=160, **FAST_FORMATS[name]
    )
    case.experts = case.experts._with_tuning(Entry(1, 2, False, True, True, True, True))
    assert_right(case)


@pytest.mark.parametrize("pair_blocks", [False, True])
@pytest.mark.parametrize("tokens", [12, 48])
@pytest.mark.parametrize("name", ["int4", "int4_packed_zeros", "mxfp4", "nvfp4"])
def test_few_rows_of_four_bit_weights(cuda, name, tokens, pair_blocks):
    """Unless blocks are paired, a stage has two steps. A tile of down is then a single stage."""
    case = make_case(
        Backend(cuda, "a16"), tokens=tokens, hidden=3360, intermediate=256, **FAST_FORMATS[name]
    )
    assert_combining_early_changes_no_bit(case, pair_blocks)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(("lead", "padding"), [(0, 0), (1, 1), (2, 2), (1, 0)])
@pytest.mark.parametrize("layout", ["gate_up", "interleaved", "ungated"])
@pytest.mark.parametrize(
    ("format", "scales", "dtype"),
    [
        ("mxfp4", (1, 32), torch.uint8),
        ("int4", (1, 32), torch.bfloat16),
        ("int4", (1, 32), torch.float32),
        ("int4", (1, 64), torch.uint8),
        ("int4", (1, 128), torch.float16),
        ("int4", (1, 128), torch.uint8),
        ("int4", (1, 96), torch.bfloat16),
        ("int4", "channel", torch.bfloat16),
    ],
    ids=str,
)
def test_four_bit_scales_may_start_anywhere(
    cuda, isa, format, scales, dtype, layout, lead, padding, decode
):
    """They are copied in whole words, whose other bytes are NaN here."""
    ids = torch.repeat_interleave(torch.tensor([17, 1, 8, 9, 16, 100]))
    sizes = {"tokens": len(ids), "experts": 6, "top_k": 1, "hidden": 928, "intermediate": 416}
    case = make_case(
        Backend(cuda, "a16"),
        layout=layout,
        format=format,
        scales=scales,
        scale_dtype=dtype,
        **sizes,
    )

    def moved(weight):
        shape = weight.scale.shape
        row = shape[2] + padding
        size = lead + shape[0] * shape[1] * row - padding
        memory = torch.full((size * dtype.itemsize,), 0xFF, dtype=torch.uint8, device=cuda)
        scale = memory.view(dtype).as_strided(shape, (shape[1] * row, row, 1), lead)
        return dataclasses.replace(weight, scale=scale.copy_(weight.scale))

    case.change_experts(gate_up=moved(case.experts.gate_up), down=moved(case.experts.down))
    case.ids = ids[:, None].to(cuda)
    case.experts = case.experts._with_tuning(Entry(1, 1, decode=decode))
    assert case.experts.explain(len(ids), 1).kernel == ("decode_mma" if decode else WORKHORSES[isa])
    assert_right(case)


def test_an_unknown_isa(cuda, monkeypatch):
    case = make_case(Backend(cuda, "auto"))
    monkeypatch.setenv("OCTOMOE_GPU_ISA", "sm70")
    with pytest.raises(ValueError, match='OCTOMOE_GPU_ISA is "sm70"'):
        case.experts(case.x, case.ids, case.weights)


@pytest.mark.parametrize(
    "name", ["x_fp8_per_block", "x_fp8_per_token_ragged", "live_tokens", "weight_on_input"]
)
def test_x_in_sorted_order(cuda, name):
    """With many rows for each expert and many features, x is copied for each slot."""
    assert_right(VARIANTS[name](Backend(cuda, "a8"), tokens=1000, intermediate=1024))


def test_x_in_sorted_order_for_a_subset(cuda):
    case = make_case(
        Backend(cuda, "a8"),
        tokens=500,
        experts=2,
        total=40,
        top_k=36,
        hidden=176,
        intermediate=1024,
    )
    case.change_experts(first_expert=3, num_experts=40)
    case.ids[1] = 0
    assert_right(case)


@pytest.mark.parametrize("precision", ["a16", "a8"])
@pytest.mark.parametrize("tokens", [1, 9, 16, 17])
@pytest.mark.parametrize(("total", "top_k"), [(8, 2), (160, 40), (256, 8), (384, 6), (520, 8)])
@pytest.mark.parametrize("grouped", [False, True])
def test_moe_on_a_few_tokens_and_some_of_the_experts(
    cuda, precision, tokens, total, top_k, grouped
):
    case = make_case(Backend(cuda, precision), tokens=tokens, experts=total // 2, total=total)
    case.change_experts(first_expert=1, num_experts=total)
    bias = torch.randn(total, device=cuda) / 8
    rule = {"score": "sigmoid", "bias": bias, "groups": 4, "top_groups": 2} if grouped else {}
    router, logits = om.Router(top_k, **rule), torch.randn(tokens, total, device=cuda)
    ids, weights = router(logits)
    chosen = torch.empty_like(ids)
    live = torch.tensor(12, dtype=torch.int32, device=cuda)
    options = {"live_tokens": live, "weight_on": "input" if grouped else "output"}
    result = om.moe(case.x, logits, router, case.experts, ids_out=chosen, **options)
    assert torch.equal(chosen, ids)
    assert torch.equal(result, case.experts(case.x, ids, weights, **options))


def assert_combining_early_changes_no_bit(case, pair_blocks):
    results = []
    for early in (False, True):
        entry = Entry(1, case.ids.shape[1], pair_blocks=pair_blocks, combine_early=early)
        case.experts = case.experts._with_tuning(entry)
        results.append(case.run())
    assert torch.equal(*results)
    assert_right(case, results[1])


@pytest.mark.parametrize("pair_blocks", [False, True])
@pytest.mark.parametrize("hidden", [784, 6416])
@pytest.mark.parametrize(
    "name", ["x_fp32", "scale_and_add", "no_combine_live", "live_tokens", "live_tokens_negative"]
)
def test_combining_early_with_options(cuda, name, hidden, pair_blocks):
    case = VARIANTS[name](Backend(cuda, "a8"), tokens=333, hidden=hidden)
    case.weights[case.ids >= 4] = torch.nan
    assert_combining_early_changes_no_bit(case, pair_blocks)


@pytest.mark.parametrize("max_sms", [None, 1, 2, 5])
@pytest.mark.parametrize("top_k", [1, 7, 11, 64])
def test_combining_early_with_any_top_k(cuda, top_k, max_sms):
    case = make_case(
        Backend(cuda, "a8"), tokens=150, experts=64, top_k=top_k, hidden=9216, intermediate=128
    )
    case.change_experts(max_sms=max_sms)
    assert_combining_early_changes_no_bit(case, None)


@pytest.mark.parametrize("pair_blocks", [False, True])
def test_down_mixed_with_gate_up(cuda, pair_blocks):
    """Many row tiles of narrow experts, with more partial results than L2 holds."""
    case = make_case(Backend(cuda, "a8"), tokens=9000, experts=5, hidden=1280, intermediate=384)
    case.experts = case.experts._with_tuning(Entry(1, 2, False, pair_blocks, None, None, False))
    assert_right(case)


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("sort_x", [False, True])
@pytest.mark.parametrize("combine", [False, True])
def test_partial_results_in_8_bits(cuda, combine, sort_x, format):
    """That is what a batch gets whose results L2 cannot keep."""
    sizes = {"tokens": 333, "total": 5, "hidden": 1296, "dtype": torch.float32}
    case = make_case(Backend(cuda, "a8"), format=format, bias=True, **sizes)
    case.options = {"combine": combine, "live_tokens": case.ids.new_tensor(320).int()}
    wide, packed = results_by_keep_in_l2(case, sort_x)
    assert_right(case, packed)
    assert 0.002 < overall_error(packed, wide) < 0.007
    assert row_errors(packed, wide).max() < 0.01


def results_by_keep_in_l2(case, sort_x=False):
    for keep in (True, False):
        entry = Entry(1, case.ids.shape[1], sort_x=sort_x, keep_in_l2=keep, combine_early=False)
        case.experts = case.experts._with_tuning(entry)
        yield case.run()


def test_partial_results_in_8_bits_keep_their_range(cuda):
    case = make_case(Backend(cuda, "a8"), tokens=200, layout="ungated", activation="relu2")
    case.x[0], case.x[1, 3] = 0, torch.nan
    case.x[2] *= 2.0**-50
    case.x[3] *= 2.0**50
    wide, packed = results_by_keep_in_l2(case)
    assert not packed[0].any()
    assert packed[1].isnan().all()
    assert row_errors(packed[2:], wide[2:].double()).max() < 0.01


INVARIANT_FORMATS = FAST_FORMATS | {"fp8_blocks": {}, "fp8_by_tensor": {"scales": "tensor"}}


@pytest.mark.parametrize("style", ["plain", "gpt_oss", "gelu"])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "a16") for name in INVARIANT_FORMATS),
        *((name, "a8") for name in (*A8_NAMES, "fp8_blocks")),
    ],
)
def test_every_kernel_and_tile_gives_an_invariant_layer_the_same_bits(cuda, name, precision, style):
    options = {
        "plain": {},
        "gpt_oss": {"bias": True, "activation": om.Activation("silu", alpha=1.7, beta=1, limit=2)},
        "gelu": {"bias": True, "activation": "gelu_tanh"},
    }[style]
    sizes = {"tokens": 1500, "experts": 8, "top_k": 3, "hidden": 1312, "intermediate": 352}
    case = make_case(
        Backend(cuda, precision), dtype=torch.float32, **sizes, **options, **INVARIANT_FORMATS[name]
    )
    case.change_experts(batch_invariant=True)
    case.options = {"weight_on": "input", "scale": 1.3} if style == "gelu" else {}
    whole = case.run()
    assert_right(case, whole)
    if precision == "a16" and name not in ("fp16", "fp8", "uint8_group_32"):
        assert case.experts.explain(1, 3).kernel == "decode_mma"
    for count in (1, 2, 9, 17, 35, 70, 110, 150, 200, 240):
        part = Case(
            case.experts, case.x[:count], case.ids[:count], case.weights[:count], case.options
        )
        assert torch.equal(part.run(), whole[:count]), count


@pytest.mark.parametrize("name", SHAPES)
def test_benchmark_layer(cuda, isa, name):
    shape, device = SHAPES[name], torch.device(cuda)
    experts = data.random_experts(shape, device)
    assert experts.workspace_bytes(2**27, shape.top_k) < 3 << 30
    for tokens in (1, 16, 200, 4096):
        case = Case(experts, *data.random_inputs(shape, tokens, device)[:3])
        case.ids[0, 0] = shape.local_experts - 1
        result = case.run()
        assert_right(case, result)
        # A race for a stage shows only once in many calls.
        assert all(torch.equal(case.run(), result) for _ in range(100 if tokens <= 200 else 1))
    expected = case.model()
    assert overall_error(result, expected) < 0.05
    assert row_errors(result, expected).quantile(0.99) < 0.08
    assert row_errors(result, expected).max() < 0.20
