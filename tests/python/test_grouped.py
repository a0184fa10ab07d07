"""Rows that come already grouped by expert, and `sort`, which groups them."""

import re

import pytest
import torch

import model
import octomoe as om
from cases import Case, assert_right, make_case
from conftest import Backend

UNWRITTEN = 7.0


def check_grouped(experts, x, starts, counts, owners, x_scale=None):
    """`owners` has each row's expert, or -1."""
    out = torch.full(x.shape, UNWRITTEN, dtype=torch.bfloat16, device=x.device)
    size = experts.workspace_bytes(owners.numel(), 1)
    scratch = torch.full((size,), 0xFF, dtype=torch.uint8, device=x.device)
    assert experts.grouped(x, starts, counts, x_scale=x_scale, out=out, workspace=scratch) is out
    used = owners >= 0
    assert (out[~used] == UNWRITTEN).all()

    ids = owners[used][:, None] + experts.first_expert
    rows = x.view(torch.uint8)[used].view(x.dtype)
    options = {} if x_scale is None else {"x_scale": x_scale[used]}
    assert_right(Case(experts, rows, ids, torch.ones_like(ids).float(), options), out[used])


@pytest.mark.parametrize("format", ["fp8", "bf16", "int4"])
@pytest.mark.parametrize("counts", [[1, 0, 2, 1], [130, 0, 17, 70]], ids=str)
def test_segments_in_any_order(backend, counts, format):
    case = make_case(backend, tokens=sum(counts) + 4, bias=True, format=format, scales="channel")
    case.change_experts(first_expert=8, num_experts=12)
    starts, owners = [0] * 4, []
    for expert in (2, 0, 3, 1):
        starts[expert] = len(owners) + 1
        owners += [-1] + [expert] * counts[expert]
    owners, starts, counts = map(case.ids.new_tensor, (owners, starts, counts))
    case.x[owners < 0] = torch.nan
    check_grouped(case.experts, case.x, starts.long(), counts, owners)


@pytest.mark.parametrize("capacity", [1, 2, 150])
@pytest.mark.parametrize("kind", ["bf16", "bf16 with gaps", "fp8", "fp8 per token"])
def test_a_slab_for_each_expert(backend, capacity, kind):
    case = make_case(backend, tokens=4 * (capacity + 3))
    counts = case.ids.new_tensor([capacity, 0, capacity // 2, capacity + 9])
    place = torch.arange(capacity, device=backend.device)
    owners = torch.where(place < counts[:, None], torch.arange(4).to(place)[:, None], -1)
    x, scale = case.x.unflatten(0, (4, -1))[:, :capacity], None
    x[owners < 0] = torch.nan
    if kind.startswith("fp8"):
        x, scale = (t.unflatten(0, (4, -1)) for t in model.quantize_rows(x.flatten(0, 1)))
        # As DeepEP has them, with consecutive tokens' scales together.
        scale = (
            scale.mT.contiguous().mT if kind == "fp8" else scale.repeat(1, 2, 1)[:, :capacity, 0]
        )
    check_grouped(
        case.experts, x if "gaps" in kind else x.contiguous(), None, counts, owners, scale
    )


def test_slabs_that_span_chunks(device):
    case = make_case(Backend(device, "a16"), tokens=1, experts=3, hidden=16, intermediate=16)
    capacity = 100_000
    assert case.experts.explain(3 * capacity, 1).chunk_tokens < 2.7 * capacity
    x = torch.randn(3, capacity + 1, 16, device=device).bfloat16()[:, 1:]
    out = case.experts.grouped(x, None, case.ids.new_tensor([0, 3, capacity]))
    ids = case.ids.new_tensor([[2]])
    assert_right(Case(case.experts, x[2, -1:], ids, ids * 0.5), out[2, -1:])


def test_starts_and_counts_are_clamped(backend):
    case = make_case(backend, tokens=8)
    tensor = case.ids.long().new_tensor
    starts, counts = tensor([-2, 6, -(2**63), 3]), tensor([4, 2**63 - 1, 2**62, -5])
    check_grouped(case.experts, case.x, starts, counts, tensor([0, 0, -1, -1, -1, -1, 1, 1]))


def test_grouped_in_a_graph(cuda):
    case = make_case(Backend(cuda, "auto"), tokens=400)
    x, counts = case.x.unflatten(0, (4, 100)), case.ids.new_zeros(4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.experts.grouped(x, None, counts)
        order = om.sort(counts, 200).slots
    counts += 100
    graph.replay()
    assert torch.equal(result, case.experts.grouped(x, None, counts))
    assert order.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("align", [1, 3, 128])
@pytest.mark.parametrize(("tokens", "experts"), [(0, 2), (1, 1), (7, 4096), (70, 5), (9000, 257)])
def test_sort(device, tokens, experts, align, dtype):
    ids = torch.randint(-1, experts + 1, (4, tokens), dtype=dtype, device=device).T
    slots, starts, counts = (part.cpu() for part in om.sort(ids, experts, align=align))
    flat = ids.flatten().cpu()
    expected, start = torch.full_like(slots, -1), 0
    for expert in range(experts):
        own = (flat == expert).nonzero()[:, 0]
        assert (starts[expert], counts[expert]) == (start, len(own))
        expected[start : start + len(own)] = own
        start += -(-len(own) // align) * align
    assert start <= len(slots)
    assert torch.equal(slots, expected)


def test_sort_then_grouped_is_the_layer(backend):
    case = make_case(backend, tokens=50, dtype=torch.float32)
    slots, starts, counts = om.sort(case.ids, 4, align=16)
    rows = case.experts.grouped(case.x[slots // 2], starts, counts)[slots >= 0]
    slots = slots[slots >= 0]
    weighted = rows * case.weights.flatten()[slots, None]
    assert_right(case, torch.zeros_like(case.x).index_add_(0, slots // 2, weighted))


FOUR = torch.zeros(4, dtype=torch.int32)
ROWS = torch.ones(6, 256)


@pytest.mark.parametrize(
    ("action", "kind", "text"),
    [
        (lambda e: e.grouped(ROWS, None, FOUR), ValueError, "must be [4, capacity, 256]"),
        (lambda e: e.grouped(ROWS, FOUR[:3], FOUR), ValueError, "starts has shape [3]"),
        (lambda e: e.grouped(ROWS, FOUR, [1, 2]), TypeError, "counts is a list"),
        (lambda e: e.grouped(ROWS, FOUR, FOUR * 1.0), TypeError, "counts has dtype float32"),
        (lambda e: e.grouped(ROWS, FOUR, FOUR, out=ROWS[:5]), ValueError, "out has shape [5, 256]"),
        (lambda _: om.sort(ROWS, 4), TypeError, "ids has dtype float32"),
        (lambda _: om.sort(FOUR, 4097), ValueError, "num_experts is 4097"),
        (lambda _: om.sort(FOUR, 4, align=0), ValueError, "align is 0"),
        (lambda _: om.sort(FOUR.expand(2**40, 4), 4), ValueError, "the number of ids is"),
    ],
)
def test_errors(action, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        action(make_case(Backend("cpu", "auto")).experts)
