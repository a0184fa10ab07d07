"""Faults that users have reported against other MoE kernels, each reduced to a small input.

A test's number and the report that it comes from are in its name and docstring.
"""

import dataclasses
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import octomoe as om
from cases import Case, assert_right, make_case, one_activation, row_errors
from conftest import Backend
from octomoe import _native

FEW_AND_MANY = pytest.mark.parametrize("tokens", [2, 600])


def small(backend, **description):
    return make_case(backend, **{"hidden": 128, "intermediate": 128} | description)


def routed(backend, ids, **description):
    ids = torch.tensor(ids, device=backend.device)
    case = small(backend, tokens=len(ids), top_k=ids.shape[1], **description)
    case.ids = ids
    return case


def chosen(device, logits, top_k, bias=None, **options):
    bias = None if bias is None else torch.tensor(bias, device=device)
    logits = torch.tensor(logits, dtype=torch.bfloat16, device=device)
    return om.Router(top_k, bias=bias, **options)(logits)[0].tolist()


@pytest.mark.slow
def test_01_an_output_past_2_to_the_31(backend):
    """sglang#4727, vllm#34507"""
    case = make_case(backend, tokens=37_450, experts=8, top_k=8, hidden=7168, intermediate=16)
    case.options["combine"] = False
    result = case.run()
    assert result.numel() > 2**31
    ends = [0, 1, -2, -1]
    last = Case(case.experts, case.x[ends], case.ids[ends], case.weights[ends], case.options)
    assert_right(last, result[ends])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 130])
def test_02_weights_past_2_to_the_32(backend, tokens):
    """kernels-community#1028"""
    one = make_case(backend, tokens=tokens, experts=1, top_k=1, hidden=6144, intermediate=2048)

    def as_last(weight):
        data, scale = (part.new_empty(256, *part.shape[1:]) for part in (weight.data, weight.scale))
        data[255], scale[255] = weight.data[0], weight.scale[0]
        return dataclasses.replace(weight, data=data, scale=scale)

    case = dataclasses.replace(one, ids=one.ids + 255)
    case.change_experts(gate_up=as_last(one.experts.gate_up), down=as_last(one.experts.down))
    assert_right(one, case.run())


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize("size", [192, 96, 64])
def test_03_shards_that_split_a_scale_block(backend, size, tokens):
    """vllm#17569, vllm#48173, sglang#10641"""
    whole = small(backend, tokens=tokens, intermediate=8 * size, pair=True, dtype=torch.float32)

    def shard(weight, axis, start):
        first, end = start // 128, -(-(start + size) // 128)
        return om.Weight(
            weight.data.narrow(axis, start, size),
            weight.scale.narrow(axis, first, end - first),
            block=(128, 128),
            offset=(start % 128, 0) if axis == 1 else (0, start % 128),
        )

    total = 0
    for start in range(0, 8 * size, size):
        case = dataclasses.replace(whole)
        case.change_experts(
            gate_up=tuple(shard(weight, 1, start) for weight in whole.experts.gate_up),
            down=shard(whole.experts.down, 2, start),
        )
        assert_on_a_fast_kernel(backend, case)
        assert_right(case)
        total += case.run()
    assert row_errors(total, whole.model()).max() < (0.2 if whole.a8 else 0.01)


def assert_on_a_fast_kernel(backend, case):
    kernel = case.experts.explain(*case.ids.shape).kernel
    if backend.device == "cuda" and not (backend.isa == "sm80" and case.a8):
        decodes = len(case.x) == 2 and not case.a8
        larger = "sm80_mma" if backend.isa == "sm80" else "sm90_wgmma"
        assert kernel == ("decode_mma" if decodes else larger)


@pytest.mark.parametrize("tokens", [2, 100])
@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 96), (128, 176), (2880, 192)])
def test_04_sizes_with_tails(backend, hidden, intermediate, tokens):
    """kernels-community#1159, vllm#49591"""
    case = make_case(backend, tokens=tokens, hidden=hidden, intermediate=intermediate)
    assert_on_a_fast_kernel(backend, case)
    wide = torch.full((tokens, hidden + 32), 7.0, device=backend.device)
    assert_right(case, case.run(out=wide[:, :hidden]))
    assert (wide[:, hidden:] == 7).all()


def test_05_no_tokens(backend):
    """sglang#38773"""
    case = small(backend, tokens=0)
    assert case.x.data_ptr() == 0
    assert case.experts(case.x, case.ids, case.weights).shape == (0, 128)
    result = om.moe(case.x, case.x[:, :4], om.Router(2), case.experts, combine=False)
    assert result.shape == (0, 2, 128)


@pytest.mark.parametrize("experts", [384, 1025, 4096])
def test_06_more_experts_than_a_block_has_threads(device, experts):
    """sglang#6946, sglang#21610"""
    case = make_case(Backend(device, "auto"), tokens=3, experts=experts, hidden=32, intermediate=16)
    logits = torch.randn(3, experts, device=device)
    logits[:, -1] = 9
    case.ids, case.weights = om.Router(2)(logits)
    assert torch.equal(case.ids.long(), logits.topk(2).indices)
    assert_right(case, om.moe(case.x, logits, om.Router(2), case.experts))


def test_07_strided_routing(backend):
    """vllm#57823, vllm#57167"""
    case, router = small(backend, tokens=2, experts=60), om.Router(2)
    logits = torch.randn(2, 64, device=backend.device)[:, :60]
    case.ids, case.weights = router(logits.contiguous())
    expected = case.run()
    assert torch.equal(om.moe(case.x, logits, router, case.experts), expected)
    case.ids, case.weights = (torch.cat([t * 0, t], 1)[:, 2:] for t in (case.ids, case.weights))
    assert torch.equal(case.run(), expected)


@pytest.mark.parametrize("layout", ["gate_up", "up_gate", "interleaved"])
def test_08_gate_and_up_are_not_swapped(backend, layout):
    """sglang#32430, flashinfer#5291"""
    # Swapped, it would be 1.762. The tolerance is one BF16 rounding.
    assert one_activation(backend, 1, 2, layout) == pytest.approx(1.4621, rel=2**-8)


def test_09_padding_marked_by_minus_one(backend):
    """vllm#46428, vllm-xpu-kernels#572"""
    case = routed(backend, [[0, -1], [-1, -1]], bias=True)
    case.x[1] = torch.nan
    result = case.run()
    assert not result[1].any()
    assert_right(case, result)


def test_10_ids_outside_the_expert_map(backend):
    """vllm#50845"""
    case = routed(backend, [[0, 3], [4, 1_000_000]], experts=2)
    alone = dataclasses.replace(case, ids=case.ids.new_tensor([[-1, 1], [-1, -1]]))
    case.change_experts(expert_map=case.ids.new_tensor([-1, -1, 0, 1]))
    assert_right(alone, case.run())


def test_11_repeated_ids(backend):
    """llama.cpp#24591, llama.cpp#26310"""
    case = routed(backend, [[2, 2]] * 9)
    case.weights[:] = torch.tensor([0.25, 0.5])
    once = Case(case.experts, case.x, case.ids[:, :1], case.weights.sum(1, keepdim=True))
    assert_right(once, case.run())


def test_12_int64_ids_and_bf16_weights(backend):
    """vllm#55147, vllm#48895"""
    case = small(backend)
    case.weights = case.weights.bfloat16().float()
    result = case.experts(case.x, case.ids.long(), case.weights.bfloat16())
    assert torch.equal(result, case.run())


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus", "none"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_13_a_row_of_bad_logits(device, score, poison):
    """vllm#39391"""
    router = om.Router(8, score=score, groups=4, top_groups=2)
    case = small(Backend(device, "auto"), tokens=3, experts=16)
    logits = torch.randn(3, 16, device=device)

    def run():
        return *router(logits), om.moe(case.x, logits, router, case.experts)

    clean = run()
    logits[1] = poison
    result = run()
    assert result[0][1].tolist() == list(range(8))
    for got, expected in zip(result, clean, strict=True):
        assert torch.equal(got[::2], expected[::2])


def test_14_how_groups_are_ranked_and_dropped(device):
    """sglang#3705, vllm#13474"""
    assert chosen(device, [0.0] * 4, 2, [-2.0, -2, -3, -3], score="sigmoid", groups=2) == [0, 1]
    keys = [0.9, 0.1, 0.6, 0.6]
    assert chosen(device, keys, 2, score="none", groups=2) == [2, 3]
    assert chosen(device, keys, 2, score="none", groups=2, group_score="max") == [0, 1]


@pytest.mark.parametrize("experts", [8, 80])
def test_15_ties_go_to_the_lowest_index(device, experts):
    """vllm#55514, vllm#54403"""
    assert chosen(device, [1.0] * experts, 3) == [0, 1, 2]
    assert chosen(device, [1.0] * experts, 3, groups=experts // 2, top_groups=2) == [0, 1, 2]
    assert chosen(device, [-0.0, 0.0], 1, score="none") == [0]


def test_16_selection_is_in_fp32(device):
    """sglang#37133"""
    assert chosen(device, [0.0, 0.0], 1, [7.0, 7.01]) == [1]


def test_17_the_routed_scale_applies_once(backend):
    """vllm#24119, sglang#8511"""
    case, logits = small(backend), torch.randn(5, 4, device=backend.device)
    case.ids, case.weights = om.Router(2, scale=2.5)(logits)
    assert case.weights.sum(1).tolist() == pytest.approx([2.5] * 5)
    assert_right(case, om.moe(case.x, logits, om.Router(2, scale=2.5), case.experts))
    assert_right(case, om.moe(case.x, logits, om.Router(2), case.experts, scale=2.5))


@pytest.mark.parametrize("format", ["fp8", "int8", "bf16", "int4"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_18_poisoned_padding_with_valid_ids(backend, poison, format):
    """vllm#40047, flashinfer#3057"""
    case = small(backend, tokens=8, format=format, scales="channel")
    case.x[5:] = 0
    expected = case.run()
    case.x[5:] = poison
    result = case.run()
    assert torch.equal(result[:5], expected[:5])
    assert result[5:].isnan().all()


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("tokens", [3, 200])
def test_19_zeros_give_exactly_zero(backend, tokens, format):
    """kernels-community#681, flashinfer#5031"""
    case = make_case(backend, tokens=tokens, activation="relu2", layout="ungated", format=format)
    positive = torch.rand(4, 256, 256, device=backend.device) / 16
    case.change_experts(gate_up=om.quantize(positive, format))
    case.x[0] = 0
    case.x[1] = -case.x[1].abs()
    case.x[2, :128] = 0
    result = case.run()
    assert not result[:2].any()
    assert result.isfinite().all()


def test_20_the_limit_clamps_both_halves(backend):
    """sglang#39920"""
    result = one_activation(backend, 20, -20, activation=om.Activation("silu", limit=10))
    assert result == pytest.approx(-99.995, rel=2**-8)


def test_21_the_same_bits_in_every_run(backend):
    """vllm#54945"""
    case = small(backend, tokens=64, experts=16, top_k=8, dtype=torch.float32)
    first = case.run()
    assert all(torch.equal(case.run(), first) for _ in range(100))


@pytest.mark.parametrize("format", ["fp8", "int8", "bf16", "mxfp4", "nvfp4", "fp32"])
def test_21_the_same_bits_in_every_batch(backend, format):
    """flashinfer#3559"""
    case = make_case(
        backend, tokens=300, experts=16, top_k=8, hidden=1152, dtype=torch.float32, format=format
    )
    case.change_experts(batch_invariant=True, precision="a8" if case.a8 else "auto")
    whole = case.run()
    assert_right(case, whole)
    for part in (slice(5, 6), slice(8, 16), slice(30, 94)):
        alone = Case(case.experts, case.x[part], case.ids[part], case.weights[part])
        assert torch.equal(alone.run(), whole[part])


@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "nvfp4"])
def test_21_with_16_bit_inputs_and_every_size_of_pass(backend, format):
    """Both experts get every token. The result is in FP32, where no rounding hides a difference."""
    case = make_case(backend, tokens=163, experts=2, hidden=384, format=format)
    case.change_experts(batch_invariant=True, precision="a8" if case.a8 else "auto")

    def run(part):
        some = Case(case.experts, case.x[part], case.ids[part], case.weights[part])
        return some.run(out=torch.empty_like(some.x, dtype=torch.float32))

    assert_right(case, case.run())
    whole = run(slice(None))
    for count in (1, 2, 3, 4, 5, 21, 160):
        assert torch.equal(run(slice(-count, None)), whole[-count:])


def test_22_a_graph_keeps_its_scratch(cuda):
    """flashinfer#4827, vllm#55336"""
    case, long = (small(Backend(cuda, "auto"), tokens=tokens) for tokens in (1, 4096))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = case.experts(case.x, case.ids, case.weights)
    case.experts(long.x, long.ids, long.weights)
    neighbours = [torch.ones(1 << power, device=cuda) for power in range(6, 22) for _ in range(3)]
    graph.replay()
    assert_right(case, result)
    assert all((neighbour == 1).all() for neighbour in neighbours)


@FEW_AND_MANY
def test_23_the_input_survives(backend, tokens):
    """vllm#28939"""
    case = small(backend, tokens=tokens)
    inputs = case.x, case.ids, case.weights
    before = [tensor.clone() for tensor in inputs]
    case.experts(*inputs)
    assert all(map(torch.equal, inputs, before))


@FEW_AND_MANY
def test_23_calls_overlap_on_their_own_streams(cuda, tokens):
    """flashinfer#4476"""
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


@FEW_AND_MANY
def test_24_new_weights_reach_a_call_or_a_graph(backend, tokens):
    """vllm#40390. On a GPU the call is a graph's replay."""
    case, other = (small(backend, tokens=tokens, bias=True) for _ in range(2))
    result = case.run()
    if result.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            case.run(out=result)
    for name in ("gate_up", "down"):
        old, new = (getattr(layer.experts, name) for layer in (case, other))
        for part in ("data", "scale", "bias"):
            getattr(old, part).copy_(getattr(new, part))
    graph.replay() if result.is_cuda else case.run(out=result)
    assert torch.equal(result, dataclasses.replace(case, experts=other.experts).run())


def test_25_a_first_call_needs_no_compiler_and_no_one_pytorch(device, tmp_path):
    """vllm#17619, flashinfer#3556, sglang#36462"""
    program = f"""
        import os, sys
        sys.path[:] = {sys.path!r}
        from cases import assert_right, make_case
        from conftest import Backend
        case = make_case(Backend({device!r}, "auto"), tokens=99, experts=16, intermediate=1536)
        os.environ["PATH"] = ""
        assert_right(case)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())
    libraries = subprocess.check_output(["ldd", Path(_native.__file__)], text=True)
    needed = [line.split()[0] for line in libraries.splitlines()]
    assert not [name for name in needed if name.startswith(("libtorch", "libc10", "libnvrtc"))]


def test_26_asking_for_instructions_that_may_be_absent(monkeypatch):
    """ktransformers#520, ktransformers#320"""
    monkeypatch.setenv("OCTOMOE_CPU_ISA", "amx")
    flags = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    assert _native.cpu_isa() != "amx" or "amx_bf16" in flags
    assert_right(small(Backend("cpu", "auto"), tokens=100))
