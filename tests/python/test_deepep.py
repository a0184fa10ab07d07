"""What expert-parallel engines hand to the experts, in their layouts, with NaN in unused rows."""

import contextlib
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import model
import octomoe as om
from cases import Case, assert_right, make_case
from conftest import Backend

RANKS, HELD, TOP_K, HIDDEN = 4, 4, 4, 384
UNWRITTEN = 7.0

each_size = pytest.mark.parametrize("tokens", [2, 48], ids=["decode", "prefill"])
each_dtype = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])


class NoOperator(TorchDispatchMode):
    def __torch_dispatch__(self, operator, *_):
        pytest.fail(f"{operator} ran, but the tensors must be read where they lie")


def everyones_tokens(backend, tokens):
    """Each rank's, one after another, with global ids. This is rank 1."""
    sizes = {"experts": HELD, "total": RANKS * HELD, "top_k": TOP_K, "hidden": HIDDEN}
    case = make_case(backend, tokens=RANKS * tokens, **sizes)
    case.change_experts(first_expert=HELD, num_experts=RANKS * HELD)
    case.ids = case.ids.long()
    case.ids[0] = torch.arange(TOP_K)  # One that needs nothing from here.
    return case, torch.where(case.ids // HELD == 1, case.ids - HELD, -1)


def padded(rows, count, filling=torch.nan):
    return torch.cat((rows, rows.new_full((count, *rows.shape[1:]), filling)))


def dispatched(x, fp8):
    """x and x_scale, which for FP8 has consecutive tokens' scales together."""
    if not fp8:
        return x, None
    codes, scales = model.quantize_rows(x.flatten(0, -2))
    return codes.view(x.shape), scales.view(*x.shape[:-1], -1).mT.contiguous().mT


@contextlib.contextmanager
def in_place(experts, x, top_k):
    """Gives `out` and `workspace`, and lets no PyTorch operator run."""
    size = experts.workspace_bytes(x.shape[:-1].numel(), top_k)
    buffers = {
        "out": torch.full(x.shape, UNWRITTEN, dtype=torch.bfloat16, device=x.device),
        "workspace": torch.full((size,), 0xFF, dtype=torch.uint8, device=x.device),
    }
    with NoOperator():
        yield buffers


def check_weighted(case):
    with in_place(case.experts, case.x, case.ids.shape[1]) as buffers:
        result = case.experts(case.x, case.ids, case.weights, **case.options, **buffers)
    assert_right(case, result)
    unused = case.x.float().isnan().any(1)
    assert unused.any()
    assert not result[unused].any()


def check_unweighted(experts, x, x_scale, starts, counts, owners):
    """`owners` has each row's local expert, or -1."""
    with in_place(experts, x, 1) as buffers:
        result = experts.grouped(x, starts, counts, x_scale=x_scale, **buffers)
    used = owners >= 0
    assert (result[~used] == UNWRITTEN).all()
    ids = owners[used][:, None] + experts.first_expert
    options = {} if x_scale is None else {"x_scale": x_scale[used]}
    rows = x.view(torch.uint8)[used].view(x.dtype)
    assert_right(Case(experts, rows, ids, torch.ones_like(ids).float(), options), result[used])


@each_size
def test_all_gather_gives_every_token_with_global_ids(backend, tokens):
    case, local = everyones_tokens(backend, tokens)
    case.x[(local < 0).all(1)] = torch.nan
    case.weights[local < 0] = torch.nan
    check_weighted(case)


@each_size
def test_all_to_all_gives_a_row_for_each_slot_by_source_rank(backend, tokens):
    case, local = everyones_tokens(backend, tokens)
    token, k = torch.where(local >= 0)
    ids = padded(case.ids[token, k, None], 3, -1)
    check_weighted(Case(case.experts, padded(case.x[token], 3), ids, torch.ones_like(ids).float()))


@each_size
@each_dtype
def test_normal_gives_each_token_once_with_local_ids(backend, tokens, fp8):
    case, local = everyones_tokens(backend, tokens)
    case.change_experts(first_expert=0)
    needed = (local >= 0).any(1)
    x, x_scale = dispatched(padded(case.x[needed], 5), fp8)
    weights = padded(case.weights.where(local >= 0, 0)[needed], 5)
    options = {"x_scale": x_scale} if fp8 else {}
    check_weighted(Case(case.experts, x, padded(local[needed], 5, -1), weights, options))


@each_size
@each_dtype
def test_low_latency_gives_a_slab_for_each_expert(backend, tokens, fp8):
    case, local = everyones_tokens(backend, tokens)
    rows = [case.x[(local == expert).any(1)] for expert in range(HELD)]
    x, x_scale = dispatched(torch.stack([padded(r, RANKS * tokens - len(r)) for r in rows]), fp8)
    counts = local.new_tensor([len(own) for own in rows]).int()
    is_used = torch.arange(RANKS * tokens).to(counts) < counts[:, None]
    owners = torch.where(is_used, torch.arange(HELD).to(counts)[:, None], -1)
    check_unweighted(case.experts, x, x_scale, None, counts, owners)


@each_size
@each_dtype
def test_expanded_gives_aligned_segments_and_their_ends(backend, tokens, fp8):
    case, local = everyones_tokens(backend, tokens)
    align, rows, owners, ends = 128, [], [], []
    for expert in range(HELD):
        own = case.x[(local == expert).any(1)]
        ends.append(len(owners) + len(own))
        rows.append(padded(own, -len(own) % align))
        owners += [expert] * len(own) + [-1] * (-len(own) % align)
    ends = local.new_tensor(ends).int()
    starts = torch.nn.functional.pad((ends[:-1] + align - 1) // align * align, (1, 0))
    x, x_scale = dispatched(torch.cat(rows), fp8)
    check_unweighted(case.experts, x, x_scale, starts, ends - starts, local.new_tensor(owners))


@pytest.mark.parametrize("max_sms", [1, 21, 108])
def test_no_cuda_kernel_has_more_blocks_than_max_sms(cuda, tmp_path, monkeypatch, max_sms):
    calls = []
    for precision, tokens in [("a16", 2), ("a16", 3000), ("a8", 3000)]:
        case = make_case(Backend(cuda, precision), tokens=tokens, experts=8, hidden=2048)
        case.change_experts(max_sms=max_sms)
        slabs, counts = case.x.expand(8, -1, -1), case.ids.new_full((8,), tokens)
        calls.append((case, slabs, counts, torch.randn(tokens, 8, device=cuda)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for isa in ("sm90", "sm80"):
            monkeypatch.setenv("OCTOMOE_GPU_ISA", isa)
            for case, slabs, counts, logits in calls:
                case.experts(case.x, case.ids, case.weights)
                case.experts.grouped(slabs, None, counts)
                om.moe(case.x, logits, om.Router(2), case.experts)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    grids = [event["args"]["grid"] for event in events if event.get("cat") == "kernel"]
    assert len(grids) >= 2 * 3 * 3 * 2
    assert max(torch.tensor(grids).prod(1)) == max_sms
