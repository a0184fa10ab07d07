"""ExpertParallel and TensorParallel on groups of processes, against the layer in one process."""

import dataclasses
import functools
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import model
import octomoe as om
from cases import Case, assert_right, make_case, random_weight, unscaled
from conftest import Backend
from octomoe.distributed import ExpertParallel, TensorParallel
from parts import CALLS, call_of, shard, some_experts, vary
from ranks import Group, Setup, on_ranks

SETUPS = [Setup(2), Setup(4), Setup(1, "cuda", "nccl"), Setup(2, "cuda")]
EXPERTS, MAX_TOKENS = 11, 40
#: For each size of group, where the ranks' experts and their slices of `intermediate` start.
SHARES = {1: (0, 11), 2: (0, 3, 11), 4: (0, 1, 6, 8, 11)}
SLICES = {1: (0, 384), 2: (0, 160, 384), 4: (0, 96, 128, 288, 384)}
MODES = {"all_to_all": {}, "all_gather": {"mode": "all_gather", "max_tokens": MAX_TOKENS}}
KINDS = (*MODES, "tensor")

each_mode = pytest.mark.parametrize("kind", MODES)
each_kind = pytest.mark.parametrize("kind", KINDS)


def only(*setups):
    return pytest.mark.parametrize("ranks", setups, indirect=True, ids=str)


@pytest.fixture(scope="module")
def groups():
    started = {setup: Group(setup) for setup in SETUPS}
    yield started
    for group in started.values():
        group.stop()


@pytest.fixture(params=SETUPS, ids=str)
def ranks(request, groups):
    if request.param.device == "cuda":
        request.getfixturevalue("cuda")
    return groups[request.param]


def own(bounds):
    return range(*bounds[dist.get_world_size()][dist.get_rank() :][:2])


def whole_case(ranks, kind, tokens=(37, 0, 1, 9), **options):
    """The same layer on every rank. Unless it is sliced, each has its own tokens."""
    sizes = {"experts": EXPERTS, "top_k": 3, "hidden": 320, "intermediate": 384} | options
    backend = Backend(ranks.device, "a16")
    case = make_case(backend, tokens=sum(tokens), pair=True, bias=True, **sizes)
    rank = 0 if kind == "tensor" else dist.get_rank()
    return Case(case.experts, *(t.split(tokens)[rank] for t in (case.x, case.ids, case.weights)))


def parallel(kind, experts, group=None, **options):
    if kind == "tensor":
        return TensorParallel(shard(experts, own(SLICES).start, own(SLICES).stop), group)
    return ExpertParallel(
        some_experts(experts, own(SHARES), EXPERTS), group, **MODES[kind] | options
    )


def check(case, result):
    if len(case.x):
        assert_right(case, result)
    else:
        assert result.shape == case.run().shape


@each_kind
@on_ranks
def test_every_call_matches_one_process(ranks, kind):
    base = whole_case(ranks, kind)
    layer = parallel(kind, base.experts)
    for call in CALLS:
        case = vary(base, call)
        result = call_of(layer, case)
        assert result.dtype == case.run().dtype, call
        check(case, result)
        assert torch.equal(result, call_of(layer, case)), call


@each_kind
@on_ranks
def test_no_rank_has_tokens(ranks, kind):
    case = whole_case(ranks, kind, tokens=(0, 0, 0, 0))
    assert call_of(parallel(kind, case.experts), case).shape == (0, 320)


@each_kind
@on_ranks
def test_leading_axes_out_and_workspace(ranks, kind):
    case = whole_case(ranks, kind, tokens=(6, 6, 6, 6), hidden=257)
    layer, case.options["add"] = parallel(kind, case.experts), case.x
    size = layer.experts.workspace_bytes(ranks.world * MAX_TOKENS, 3)
    scratch = torch.full((size,), 0xFF, dtype=torch.uint8, device=ranks.device)
    x, ids, weights = (t.unflatten(0, (2, 3)) for t in (case.x.clone(), case.ids, case.weights))
    assert layer(x, ids, weights, add=x, out=x, workspace=scratch) is x
    check(case, x.flatten(0, 1))


@each_mode
@on_ranks
def test_scattered_shares_and_a_rank_with_none(ranks, kind):
    case, holders = whole_case(ranks, kind), max(ranks.world - 1, 1)
    ids = [expert for expert in range(EXPERTS)[::-1] if expert % holders == dist.get_rank()]
    layer = ExpertParallel(some_experts(case.experts, ids, EXPERTS), **MODES[kind])
    check(case, call_of(layer, case))


@each_mode
@on_ranks
def test_fp8_transport_rounds_x_and_nothing_else(ranks, kind):
    case = whole_case(ranks, kind)
    result = call_of(parallel(kind, case.experts, fp8=True), case)
    case.x, case.options["x_scale"] = model.quantize_rows(case.x)
    check(case, result)


@each_kind
@on_ranks
def test_nan_stays_in_its_token(ranks, kind):
    case = whole_case(ranks, kind, tokens=(5, 5, 5, 5))
    layer = parallel(kind, case.experts)
    before = call_of(layer, case)
    case.x[2] = torch.nan
    after = call_of(layer, case)
    assert after[2].isnan().all()
    assert torch.equal(after[[0, 1, 3, 4]], before[[0, 1, 3, 4]])


@only(Setup(4))
@on_ranks
def test_a_token_travels_once_to_each_rank_that_it_needs(ranks):
    case, seen = whole_case(ranks, "all_to_all"), []
    layer, exchange = parallel("all_to_all", case.experts, fp8=True), dist.all_to_all_single

    def record(result, rows, received, sent, group):
        seen.append((sent, received, rows.shape[1] * rows.itemsize))
        exchange(result, rows, received, sent, group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", record)
        call_of(layer, case)
    needed = [
        int(((case.ids >= first) & (case.ids < stop)).any(1).sum())
        for first, stop in itertools.pairwise(SHARES[4])
    ]
    (sent, _, row_bytes), (_, returned, sum_bytes) = seen
    assert sent == returned == needed
    assert (row_bytes, sum_bytes) == (320 + 3 * 16, 2 * 320)


@only(Setup(4))
@on_ranks
def test_parts_are_added_in_the_ranks_order_and_may_exceed_fp16(ranks):
    """Rank r gives a constant. Only in their order does FP32 lose the 1 and keep the 2."""
    constant = (2.0**30, 1.0, -(2.0**30), 2.0)[dist.get_rank()]
    zeros = torch.zeros(1, 2, 2)
    down = unscaled(zeros[..., :1], bias=torch.full((1, 2), constant))
    layer = ExpertParallel(om.Experts(unscaled(zeros), down, first_expert=dist.get_rank()))
    ids = torch.tensor(list(itertools.permutations(range(4))))
    assert (layer(torch.ones(len(ids), 2).half(), ids, torch.ones(ids.shape)) == 2).all()


@only(Setup(4))
@on_ranks
def test_tensor_parallel_within_expert_parallel_groups(ranks):
    rank, case = dist.get_rank(), whole_case(ranks, "tensor")
    slices, shares = (
        dist.new_subgroups_by_enumeration(members)[0]
        for members in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    held = some_experts(case.experts, range(*SHARES[2][rank // 2 :][:2]), EXPERTS)
    sliced = TensorParallel(shard(held, *SLICES[2][rank % 2 :][:2]), slices)
    check(dataclasses.replace(case, experts=held), call_of(sliced, case))
    check(case, call_of(ExpertParallel(held, shares), case))


@only(Setup(2))
@each_kind
@on_ranks
def test_backward_raises(ranks, kind):
    case = whole_case(ranks, kind, tokens=(2, 2))
    case.x = case.x.clone().requires_grad_()
    result = call_of(parallel(kind, case.experts), case)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


@only(Setup(1, "cuda", "nccl"))
@pytest.mark.parametrize("kind", ["all_gather", "all_gather fp8", "tensor"])
@on_ranks
def test_in_a_graph(ranks, kind):
    kind, *fp8 = kind.split()
    case = vary(whole_case(ranks, kind), "live tokens")
    layer = parallel(kind, case.experts, **{"fp8": True} if fp8 else {})
    call_of(layer, case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call_of(layer, case)
    for live in (30, 3):
        for tensor in (case.x, case.options["add"]):
            tensor.normal_()
        case.ids.random_(EXPERTS)
        case.options["live_tokens"].fill_(live)
        graph.replay()
        assert result[:live].any(1).all()
        assert torch.equal(result, call_of(layer, case))


@only(Setup(1, "cuda", "nccl"))
@on_ranks
def test_all_to_all_refuses_a_graph(ranks):
    case = whole_case(ranks, "all_to_all")
    layer = parallel("all_to_all", case.experts)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), refused("in a CUDA graph it must be"):
        call_of(layer, case)


def refused(text, kinds=ValueError):
    return pytest.raises(kinds, match=re.escape(text))


@only(Setup(2), Setup(2, "cuda"))
@on_ranks
def test_ranks_that_disagree_are_told_which(ranks):
    rank, experts = dist.get_rank(), whole_case(ranks, "tensor").experts
    share = some_experts(experts, own(SHARES), EXPERTS)

    def odd(**changes):
        return dataclasses.replace(share, **changes) if rank else share

    for name, value, text in [
        ("precision", "a8", "precision is 'a16' on rank 0, but 'a8' on rank 1"),
        ("activation", "gelu", "activation.kind is 'silu' on rank 0, but 'gelu' on rank 1"),
        ("num_experts", 12, "num_experts is 11 on rank 0, but 12 on rank 1"),
        ("first_expert", 2, "expert 2 is on ranks 0 and 1"),
    ]:
        with refused(text):
            ExpertParallel(odd(**{name: value}))
    with refused("expert 11 is on no rank"):
        ExpertParallel(dataclasses.replace(share, num_experts=12))
    with refused("intermediate is 384 on rank 0, but 128 on rank 1"):
        ExpertParallel(shard(share, 0, 128) if rank else share)
    with refused("hidden is 320 on rank 0, but 64 on rank 1"):
        TensorParallel(whole_case(ranks, "tensor", hidden=64).experts if rank else experts)
    with refused("experts is range(0, 3) on rank 0, but range(3, 11) on rank 1"):
        TensorParallel(share)
    with refused("the class is 'ExpertParallel' on rank 0, but 'TensorParallel' on rank 1"):
        (TensorParallel if rank else ExpertParallel)(share)
    with refused("max_tokens is 4 on rank 0, but 5 on rank 1; fp8 is False on rank 0, but True"):
        ExpertParallel(share, mode="all_gather", max_tokens=4 + rank, fp8=bool(rank))
    for options, text in [
        ({"mode": "ring"}, "mode is 'ring', but must be one of"),
        ({"mode": "all_gather"}, "max_tokens is None, but with mode='all_gather' it must be 1 or"),
        ({"max_tokens": 4}, "max_tokens is 4, but with mode='all_to_all' it must be None"),
        ({"fp8": 1}, "fp8 is a int"),
        ({"experts": None}, "experts is a NoneType"),
    ]:
        with refused(text, (TypeError, ValueError)) as error:
            ExpertParallel(**{"experts": share} | (options if rank else {}))
        assert ("rank 1 failed" in str(error.value)) == (rank == 0)
    with refused("group is a int", TypeError):
        TensorParallel(experts, dist.GroupMember.NON_GROUP_MEMBER)


@only(Setup(2), Setup(2, "cuda"))
@each_kind
@on_ranks
def test_one_ranks_bad_call_fails_on_all_and_the_next_works(ranks, kind):
    case = whole_case(ranks, kind, tokens=(4, 4))
    layer, (x, ids, weights) = parallel(kind, case.experts), (case.x, case.ids, case.weights)
    good = {"x": x, "ids": ids, "weights": weights}
    small = x.new_empty(8, dtype=torch.uint8)
    more = {name: tensor.repeat(11, 1) for name, tensor in good.items()} | {"out": None}
    mistakes = [
        ({"x": x[:, :5]}, "x has shape [4, 5], but must be [..., 320]"),
        ({"x": x.half()}, "x's dtype is 'torch.bfloat16' on rank 0, but 'torch.float16' on rank 1"),
        ({"x": x.to(model.FP8)}, "x_scale is missing"),
        ({"x": x.to(model.FP8), "x_scale": weights[:2]}, "x_scale has shape [2, 3]"),
        ({"ids": ids[:, :2], "weights": weights[:, :2]}, "top_k is 3 on rank 0, but 2 on rank 1"),
        ({"ids": ids[:, :0]}, "top_k from 1 to 64"),
        ({"ids": weights}, "ids has dtype float32"),
        ({"weights": None}, "weights is a NoneType"),
        ({"weights": weights.to("meta")}, "weights is on meta"),
        ({"scale": 2}, "scale is 1.0 on rank 0, but 2.0 on rank 1"),
        ({"scale": torch.inf}, "scale is inf"),
        ({"add": x, "combine": False, "out": None}, "add was given"),
        ({"live_tokens": ids}, "live_tokens has shape [4, 3]"),
        ({"out": x[:3]}, "out has shape [3, 320]"),
        ({"out": x[:1].expand_as(x)}, "make its elements overlap"),
        ({"out": torch.inference_mode()(x.clone)()}, "out was made in inference mode"),
        ({"workspace": small}, "workspace"),
    ]
    if kind != "all_to_all":
        mistakes.append(
            (more, "tokens is 4 on rank 0, but 44" if kind == "tensor" else "44 tokens")
        )
    for changes, text in mistakes:
        out = torch.full_like(x, 7)
        with refused(text, (TypeError, ValueError)):
            layer(**good | {"out": out} | (changes if dist.get_rank() else {}))
        assert (out == 7).all()
    with refused("workspace has 8 bytes"):
        call_of(layer, case, workspace=small)
    check(case, call_of(layer, case))


def test_a_process_group_comes_first():
    with refused("Call torch.distributed.init_process_group first"):
        ExpertParallel(make_case(Backend("cpu", "a16")).experts)


def lose_a_rank(ranks, kind, fate):
    """Rank 1 dies before a call or in the middle of one, or never makes it."""
    case = whole_case(ranks, kind, tokens=(9, 9, 9, 9))
    dist.barrier()
    layer = parallel(kind, case.experts, dist.new_group(timeout=timedelta(seconds=3)))
    check(case, call_of(layer, case))
    dist.barrier()

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == 1:
        om._native.run = die
        if fate != "silent":
            (die if fate == "before" else functools.partial(call_of, layer, case))()
        return
    out = torch.full_like(case.x, 7)
    with pytest.raises(RuntimeError):
        call_of(layer, case, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("world", "kind", "fate"),
    [
        (2, "all_to_all", "before"),
        (2, "tensor", "silent"),
        *((4, kind, "midway") for kind in KINDS),
    ],
)
def test_a_lost_rank_is_an_error_on_the_others(world, kind, fate):
    group = Group(Setup(world))
    group.run(lose_a_rank, {"kind": kind, "fate": fate}, dying=None if fate == "silent" else 1)
    group.stop()


def run_loaded_parts(ranks, folder):
    rank, layer = dist.get_rank(), om.load(folder, 1, device=ranks.device)
    case = whole_case(ranks, "tensor", hidden=256, experts=8)
    case.experts = dataclasses.replace(layer.experts, precision="a16")
    for kind, part in [
        (TensorParallel, {"shard": (rank, ranks.world)}),
        (ExpertParallel, {"experts": range(8)[rank * 8 // ranks.world :][: 8 // ranks.world]}),
    ]:
        experts = om.load(folder, 1, device=ranks.device, **part).experts
        check(case, call_of(kind(dataclasses.replace(experts, precision="a16")), case))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """FP8 blocks that the shards start inside, and gpt-oss with its biases."""
    folder, block = tmp_path_factory.mktemp("checkpoints"), "model.layers.1.mlp"
    torch.manual_seed(0)
    fp8 = {f"{block}.gate.weight": torch.randn(8, 256) / 16}
    for name, shape in {"gate": (384, 256), "up": (384, 256), "down": (256, 384)}.items():
        weight = random_weight(8, *shape, "cpu")
        for expert in range(8):
            own = f"{block}.experts.{expert}.{name}_proj.weight"
            fp8 |= {own: weight.data[expert], f"{own}_scale_inv": weight.scale[expert]}
    mxfp4 = {f"{block}.router.weight": torch.randn(8, 256), f"{block}.router.bias": torch.randn(8)}
    for name, shape in {"gate_up": (768, 256), "down": (256, 384)}.items():
        weight = random_weight(8, *shape, "cpu", format="mxfp4", bias=True)
        parts = (weight.data.unflatten(2, (-1, 16)), weight.scale, weight.bias)
        for key, tensor in zip(("blocks", "scales", "bias"), parts, strict=True):
            mxfp4[f"{block}.experts.{name}_proj_{key}"] = tensor
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256}
    for family, method, tensors in [("qwen3_moe", "fp8", fp8), ("gpt_oss", "mxfp4", mxfp4)]:
        scheme = {"quant_method": method, "weight_block_size": [128, 128]}
        config = {"model_type": family, "intermediate_size": 384, "quantization_config": scheme}
        (folder / method).mkdir()
        (folder / method / "config.json").write_text(json.dumps(config | sizes))
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, folder / method / "model.safetensors")
    return folder


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_parts_from_a_checkpoint(ranks, checkpoints, format):
    ranks.run(run_loaded_parts, {"folder": checkpoints / format})


def refuse_loaded_parts(ranks, folder):
    rank = dist.get_rank()
    half = range(4 * rank, 4 * rank + 4)

    def part(format="fp8", **options):
        return om.load(folder / format, 1, **options).experts

    other = ("fp8", "fp8_again")[rank]
    for kind, experts, text in [
        (TensorParallel, part(), "the slices must not overlap"),
        (TensorParallel, part(shard=(0, 2)), "the slices must not overlap"),
        (TensorParallel, part(shard=(rank, 4)), "hold 192 of an intermediate of 384"),
        (TensorParallel, part(shard=(rank, 2), experts=range(4)), "hold 4 of 8 experts"),
        (TensorParallel, part(other, shard=(rank, 2)), "must be parts of one layer"),
        (ExpertParallel, part(other, experts=half), "must be parts of one layer"),
        (ExpertParallel, part(experts=half, shard=(rank, 2)), "must hold the same slice"),
        (ExpertParallel, part(experts=half, shard=(0, 2)), "no process has the rest"),
    ]:
        with refused(text):
            kind(experts)


@only(Setup(2))
def test_loaded_parts_that_do_not_make_up_the_layer_are_refused_on_every_rank(ranks, checkpoints):
    again = shutil.copytree(checkpoints / "fp8", checkpoints / "fp8_again")
    tensors = load_file(checkpoints / "fp8/model.safetensors")
    tensors["model.layers.1.mlp.gate.weight"] = torch.randn(8, 256)
    save_file(tensors, again / "model.safetensors")
    ranks.run(refuse_loaded_parts, {"folder": checkpoints})


def test_the_torchrun_example(device, checkpoints):
    example = Path(__file__).parents[2] / "examples" / "parallel.py"
    world = 1 if device == "cuda" else 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*torchrun, *loopback, example, checkpoints / "fp8", "--layer=1", f"--device={device}"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=120,
    )
    errors = [float(error) for error in re.findall(r"([\d.]+)%", output)]
    assert len(errors) == 3
    assert max(errors) < 1
