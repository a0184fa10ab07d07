"""om.Hybrid, and what builds it. Without a GPU, both of its sides are on the CPU."""

import concurrent.futures
import copy
import dataclasses
import functools
import gc
import math
import re
import weakref

import pytest
import torch

import hybrid as example
import models
import octomoe as om
from cases import assert_right
from hybrids import EXPERTS, RESIDENT, hybrid_of, resident, whole_case
from models import error_of, make_model
from octomoe.hybrid import break_even, slices, streaming
from octomoe.hybrid.pinned import host_empty
from octomoe.integrations.transformers import patch
from parts import CALLS, call_of, vary

each_way = pytest.mark.parametrize("stream", [False, True], ids=["on_host", "streamed"])


@pytest.fixture(autouse=True)
def _small_groups(monkeypatch):
    """Of two or three experts, so that both buffers are used again."""
    monkeypatch.setattr(streaming, "GROUP_BYTES", 600_000)


@each_way
@pytest.mark.parametrize("resident", RESIDENT)
def test_every_call_matches_the_whole_layer(device, resident, stream):
    base = whole_case(device, bias=True, hidden=320)
    layer = hybrid_of(base, RESIDENT[resident], stream=stream)
    for call in CALLS:
        case = vary(base, call)
        result = call_of(layer, case)
        assert (result.dtype, result.device) == (case.run().dtype, case.x.device), call
        assert_right(case, result)
        assert torch.equal(result, call_of(layer, case)), call


@each_way
@pytest.mark.parametrize(
    "options",
    [
        {"format": "bf16", "layout": "interleaved"},
        {"format": "int4", "scales": (1, 32), "zero": "packed", "pair": True},
        {"format": "mxfp4", "layout": "ungated"},
        {"format": "nvfp4", "scales": "halves"},
        {"format": "int8", "scales": "halves"},
    ],
    ids=lambda options: options["format"],
)
def test_formats_and_numbers_for_each_expert(device, options, stream):
    limits = torch.linspace(0.1, 2, EXPERTS, device=device)
    case = whole_case(device, 70, activation=om.Activation("silu", limit=limits), **options)
    assert_right(case, call_of(hybrid_of(case, stream=stream), case))


@each_way
@pytest.mark.parametrize("resident", ["scattered", "none"])
def test_leading_axes_out_and_few_tokens(device, resident, stream):
    case = whole_case(device, 6)
    layer = hybrid_of(case, RESIDENT[resident], stream=stream)
    assert layer(case.x[:0], case.ids[:0], case.weights[:0]).shape == (0, 256)
    assert_right(case, torch.stack([*map(layer, case.x, case.ids, case.weights)]))
    assert not layer(case.x, case.ids * 0 - 1, case.weights).any()
    case.options["add"] = case.x
    x, ids, weights = (t.unflatten(0, (2, 3)) for t in (case.x.clone(), case.ids, case.weights))
    scratch = x.new_empty(case.experts.workspace_bytes(6, 3), dtype=torch.uint8)
    assert layer(x, ids, weights, add=x, out=x, workspace=scratch) is x
    assert_right(case, x.flatten(0, 1))


@pytest.mark.parametrize("tokens", [1, 7, 1500])
def test_inputs_of_one_shape_may_lie_differently_in_each_call(device, tokens):
    case = whole_case(device, tokens)
    layer = hybrid_of(case, stream=False)

    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    def padded(tensor):
        return tensor.repeat(1, 2)[:, : tensor.shape[1]]

    def widened(tensor):
        return tensor.float() if tensor.is_floating_point() else tensor.long()

    for lay in (torch.clone, shifted, padded, widened, shifted):
        other = whole_case(device, tokens)
        case.x, case.ids, case.weights = map(lay, (other.x, other.ids, other.weights))
        assert_right(case, call_of(layer, case))


@each_way
def test_host_weights_are_read_at_each_call(device, stream):
    case = whole_case(device)
    layer = hybrid_of(case, [], stream=stream)
    with torch.inference_mode():
        before = call_of(layer, case)
    layer.cpu_experts.down.scale.neg_()
    assert torch.equal(call_of(layer, case), -before)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("tokens", [3, 12_000], ids=["one_chunk", "two_chunks"])
def test_the_sum_waits_for_all_of_the_hosts_threads(device, tokens, threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    case = whole_case(device, tokens, hidden=256, intermediate=32)
    layer = hybrid_of(case, stream=False)
    assert (layer.cpu_experts.explain(tokens, 3).chunk_tokens < tokens) == (tokens > 3)
    for _ in range(2):
        case.x.normal_()
        gpu = call_of(layer.gpu_experts, case, out=case.x.float())
        host = layer.cpu_experts(
            case.x.cpu(), case.ids.cpu(), case.weights.cpu(), out=torch.empty(case.x.shape)
        )
        assert torch.equal(call_of(layer, case), (gpu + host.to(device)).bfloat16())


def test_only_the_experts_in_use_are_streamed(device, monkeypatch):
    case, copied, copy_into = whole_case(device), [], slices.copy_into
    layer = hybrid_of(case, range(4), stream=True)
    case.ids[:] = case.ids.new_tensor([1, 6, 10])
    monkeypatch.setattr(
        slices,
        "copy_into",
        lambda *given, wait: copied.extend(given[2]) or copy_into(*given, wait=wait),
    )
    assert_right(case, call_of(layer, case))
    assert copied == [2, 6]


@each_way
def test_calls_overlap_on_threads_and_streams(device, stream):
    case = whole_case(device, 64)
    layer, api = hybrid_of(case, stream=stream), torch.get_device_module(device)
    batches = list(zip(*(t.split(4) for t in (case.x, case.ids, case.weights)), strict=True))
    expected = torch.cat([layer(*batch) for batch in batches])
    api.synchronize()

    def run(_):
        results, streams = [], [api.Stream(), api.Stream()]
        for index, (x, ids, weights) in enumerate(batches):
            with api.stream(streams[index // 3 % 2]):
                if device == "cuda":  # So that the inputs come late.
                    torch.cuda._sleep(500_000)
                results.append(layer(x.clone(), ids, weights))
        api.synchronize()
        return torch.cat(results)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(run, range(2)))


def test_long_cuda_batches_stream_from_the_break_even(cuda, monkeypatch):
    case = whole_case(cuda, 200)
    short = dataclasses.replace(case, x=case.x[:9], ids=case.ids[:9], weights=case.weights[:9])
    layer, on_host, streamed = (hybrid_of(case, stream=way) for way in (None, False, True))
    monkeypatch.setattr(break_even, "_known", {})
    assert_right(case, call_of(layer, case))
    (key,) = break_even._known
    assert not torch.equal(call_of(on_host, case), call_of(streamed, case))
    for rows, batch, expected in [(0, short, on_host), (40, case, streamed), (70, case, on_host)]:
        break_even._known[key] = rows
        assert torch.equal(call_of(layer, batch), call_of(expected, batch))
    break_even._known[key] = 0
    case.change_experts(batch_invariant=True)
    assert torch.equal(call_of(hybrid_of(case), case)[:9], call_of(hybrid_of(case), short))


def test_the_break_even_is_timed_once_and_draws_no_random_number(device, monkeypatch):
    monkeypatch.setattr(break_even, "_known", {})
    case, api = whole_case(device), torch.cuda if device == "cuda" else torch
    state = api.get_rng_state()
    rows = hybrid_of(case)._break_even_rows(case.x.device)
    assert torch.equal(state, api.get_rng_state())
    monkeypatch.delattr(break_even, "_seconds")
    assert hybrid_of(case)._break_even_rows(case.x.device) == rows >= 0


@pytest.mark.parametrize(
    ("seconds", "rows"), [((1, 3, 2), 50), ((1, 2, 3), 188), ((2, 3, 1), 0), ((2, 2, 3), math.inf)]
)
def test_the_break_even_is_where_the_lines_cross(seconds, rows):
    assert break_even.crossing(*seconds) == rows


def test_host_memory_is_pinned_for_cuda_until_it_is_freed(cuda):
    for _ in range(3):  # Pinning fails where pages are still pinned.
        tensor = host_empty((3, 1 << 20), torch.bfloat16)
        assert tensor[1:].is_pinned()
        del tensor


def test_torch_compile_runs_it_between_graphs():
    case = whole_case("cpu")
    layer = hybrid_of(case)
    compiled = torch.compile(lambda x: layer(x + 0, case.ids, case.weights), backend="eager")
    assert_right(case, compiled(case.x))


@each_way
def test_backward_raises(stream):
    case = whole_case("cpu")
    result = hybrid_of(case, stream=stream)(case.x.requires_grad_(), case.ids, case.weights)
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def refused(text):
    return pytest.raises((TypeError, ValueError), match=re.escape(text))


@each_way
def test_bad_calls(device, stream):
    case = whole_case(device)
    layer, out = hybrid_of(case, stream=stream), torch.full_like(case.x, 7)
    good = {"x": case.x, "ids": case.ids, "weights": case.weights, "out": out}
    for changes, text in [
        ({"x": None}, "x is a NoneType"),
        ({"x": case.x[:, :5]}, "x has shape [9, 5]"),
        ({"ids": case.weights}, "ids has dtype"),
        ({"weights": [1]}, "weights is a list"),
        ({"weights": case.weights.to("meta")}, "weights is on meta"),
        ({"add": case.x[:2]}, "add has shape [2, 256]"),
        ({"combine": False}, "out has shape [9, 256], but must be [9, 3, 256]"),
        ({"out": out[:1]}, "out has shape [1, 256]"),
        ({"out": out.int()}, "out has dtype"),
        ({"workspace": case.x.new_empty(1)}, "workspace has 2 bytes"),
    ]:
        assert_right(case, call_of(layer, case))
        with refused(text):
            layer(**good | changes)
    assert (out == 7).all()
    with refused("x is on meta"):
        hybrid_of(case, [], stream=stream)(
            *(t.to("meta") for t in (case.x, case.ids, case.weights))
        )


def test_bad_sides(device):
    gpu, cpu = hybrid_of(whole_case(device)).sides
    with refused("expert 0 is in gpu_experts and in cpu_experts"):
        om.Hybrid(dataclasses.replace(gpu, expert_map=None), cpu)
    with refused("cpu_experts has a hidden size of 64"):
        om.Hybrid(gpu, whole_case("cpu", hidden=64).experts)
    with refused("cpu_experts is a NoneType"):
        om.Hybrid(gpu, None)
    with refused("stream is a str"):
        om.Hybrid(gpu, cpu, stream="auto")
    with refused("threads is 0, but must be from 1 to"):
        om.Hybrid(gpu, cpu, threads=0)
    if device == "cuda":
        with refused("cpu_experts is on cuda:0, but must be on the CPU"):
            om.Hybrid(cpu, gpu)


# Loading and patching.

FP32_EXPERT_BYTES = 3 * models.HIDDEN * models.INTERMEDIATE * 4
#: Twice the promise for FP32, since both sides have it.
FP32_ERROR = 2e-5


@pytest.mark.parametrize("family", ["deepseek_v4", "llama4_text", "gpt_oss"])
def test_load_places_the_most_used(tmp_path, device, family):
    make_model(family).save_pretrained(tmp_path)
    x, input_ids = torch.randn(9, models.HIDDEN), torch.randint(models.VOCABULARY, (9,))
    expected = om.load(tmp_path, 0)(x, input_ids)
    for budget, options, ids in [
        (3.5, {"counts": [0, 9, 1, 1, 5, 0, 0, 7]}, [1, 4, 7]),
        (2.5, {}, [0, 1]),
        (0, {}, []),
        (9, {}, list(range(8))),
    ]:
        size = int(budget * FP32_EXPERT_BYTES)
        layer = om.load(tmp_path, 0, device=device, gpu_bytes=size, **options)
        assert resident(layer.experts) == ids
        assert isinstance(layer.experts, om.Hybrid) == (len(ids) < 8)
        assert error_of(layer(x.to(device), input_ids.to(device)), expected) < FP32_ERROR


def test_a_part_of_a_layer_is_placed_and_moved(tmp_path, device):
    make_model("deepseek_v3").save_pretrained(tmp_path)
    part, x = {"experts": range(3, 8), "shard": (1, 2)}, torch.randn(9, models.HIDDEN)
    expected = om.load(tmp_path, 1, **part)(x)
    layer = om.load(tmp_path, 1, **part, gpu_bytes=FP32_EXPERT_BYTES, counts=torch.arange(8))
    assert resident(layer.experts) == [6, 7]
    assert "2 + 3 of 8 experts" in repr(layer)
    host, moved = layer.experts.cpu_experts.down.data, layer.to(device)
    assert moved.experts.cpu_experts.down.data is host
    assert host.is_pinned() == torch.cuda.is_available()
    assert moved.experts.gpu_experts.down.data.device.type == device
    assert error_of(moved(x.to(device)), expected) < FP32_ERROR
    twin = copy.deepcopy(moved)
    twin.load_state_dict(moved.state_dict(), assign=True)
    assert error_of(twin.cpu()(x), expected) < FP32_ERROR


def test_load_puts_no_more_in_cuda_memory_than_it_may(tmp_path, cuda):
    make_model("mixtral").save_pretrained(tmp_path)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    om.load(tmp_path, 0, device=cuda, gpu_bytes=3 * FP32_EXPERT_BYTES)
    assert 3 <= (torch.cuda.max_memory_allocated() - before) / FP32_EXPERT_BYTES < 3.1


def placed(model):
    return [module.experts for module in model.modules() if hasattr(module, "_hold")]


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    ("experts", "counts", "ids"),
    [
        (5, None, [[0, 1, 2], [0, 1]]),
        (9, [torch.arange(8), torch.arange(8) + 8], [[7], list(range(8))]),
        (0, None, [[], []]),
    ],
    ids=["evenly", "by_counts", "none"],
)
def test_patch_shares_one_budget_among_the_blocks(device, family, experts, counts, ids):
    theirs = make_model(family)
    ours = patch(copy.deepcopy(theirs), int((experts + 0.5) * FP32_EXPERT_BYTES), counts=counts)
    ours.to(device)
    assert list(map(resident, placed(ours))) == ids
    on_device = [t for t in ours.buffers() if t.dim() == 3 and t.device.type == "cuda"]
    assert sum(t.nbytes for t in on_device) == (device == "cuda") * experts * FP32_EXPERT_BYTES
    tokens = torch.randint(2, models.VOCABULARY, (2, 6))
    assert error_of(ours(tokens.to(device)).logits, theirs(tokens).logits) < 1e-4


@pytest.mark.parametrize("format", [None, "fp8"])
def test_patch_frees_the_originals(device, format):
    model = make_model("mixtral").to(device)
    originals = [weakref.ref(t.untyped_storage()) for t in model.parameters() if t.dim() == 3]
    patch(model, FP32_EXPERT_BYTES + 1000, format=format)
    gc.collect()
    assert [original() for original in originals] == [None] * 4
    assert sum(len(resident(own)) for own in placed(model)) == (4 if format else 1)
    with refused("already placed"):
        patch(model, 0)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"gpu_bytes": -1}, "gpu_bytes is -1, but must be 0 or more"),
        ({"gpu_bytes": 1e9}, "gpu_bytes is a float"),
        ({"counts": [1] * 8}, "counts was given, but it needs gpu_bytes"),
        ({"gpu_bytes": 0, "counts": [1] * 7}, "counts has shape [7], but must be ["),
        ({"gpu_bytes": 0, "counts": "many"}, "counts is a str"),
    ],
)
def test_bad_budgets(tmp_path, options, text):
    model = make_model("mixtral")
    model.save_pretrained(tmp_path)
    with refused(text):
        om.load(tmp_path, 0, **options)
    with refused(text):
        patch(model, **options)
    with refused("counts has nan"):
        om.load(tmp_path, 0, gpu_bytes=0, counts=[math.nan] * 8)


def test_the_example(device, capsys, monkeypatch):
    monkeypatch.setitem(example.SHAPES, "tiny", example.Shape("tiny", 8, 8, 2, 256, 256))
    monkeypatch.setattr(example, "ROUNDS", 1)
    monkeypatch.setattr(example, "CALLS", 4)
    example.main(["--shape=tiny", f"--device={device}", "--tokens=40"])
    errors = [float(error) for error in re.findall(r"([\d.]+)%", capsys.readouterr().out)]
    assert len(errors) == 4
    assert max(errors[:3]) < 1
    assert errors[3] < 5
