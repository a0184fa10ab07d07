"""What only a GPU has: the planner's choices, graphs and streams, and the full-size layers."""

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


@pytest.mark.parametrize(
    ("precision", "tokens", "description", "expected"),
    [
        ("auto", 1, {}, ("decode_mma", "a16")),
        ("auto", 4096, {}, ("sm90_wgmma", "a8")),
        ("a8", 1, {}, ("sm90_wgmma", "a8")),
        ("a16", 4096, {}, ("decode_mma", "a16")),
        ("auto", 1, {"hidden": 2880, "intermediate": 176}, ("decode_mma", "a16")),
        (
            "auto",
            4096,
            {"hidden": 2880, "intermediate": 192, "layout": "interleaved"},
            ("sm90_wgmma", "a8"),
        ),
        ("auto", 4096, {"hidden": 130}, ("decode_mma_bytewise", "a16")),
        ("a8", 4096, {"scales": (1, 128)}, ("decode_mma", "a8")),
    ],
)
def test_explain_names_the_kernel(cuda, precision, tokens, description, expected):
    plan = make_case(Backend(cuda, precision), **description).experts.explain(tokens, 2)
    assert (plan.kernel, plan.precision) == expected


@ONE_FOR_EACH_PIPELINE
def test_a_graph_replays_with_new_values(cuda, tokens):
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
def test_chained_calls_see_each_others_results(cuda, tokens):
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


@ONE_FOR_EACH_PIPELINE
def test_calls_overlap_on_their_own_streams(cuda, tokens):
    cases = [
        make_case(Backend(cuda, "auto"), tokens=tokens, hidden=2048, intermediate=1024)
        for _ in range(3)
    ]
    expected = [case.run() for case in cases]
    torch.cuda.synchronize()
    results = []
    for case in cases * 4:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)  # The copy comes late for a call on any other stream.
            results.append(case.experts(case.x.clone(), case.ids, case.weights))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 4))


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


@pytest.mark.parametrize("name", SHAPES)
def test_benchmark_layer(cuda, name):
    shape, device = SHAPES[name], torch.device(cuda)
    experts = data.random_experts(shape, device)
    assert experts.workspace_bytes(2**27, shape.top_k) < 3 << 30
    for tokens in (1, 16, 200, 4096):
        case = Case(experts, *data.random_inputs(shape, tokens, device)[:3])
        case.ids[0, 0] = shape.local_experts - 1
        result = case.run()
        assert_right(case, result)
        assert torch.equal(case.run(), result)
    expected = case.model()
    assert overall_error(result, expected) < 0.05
    assert row_errors(result, expected).quantile(0.99) < 0.08
    assert row_errors(result, expected).max() < 0.20
