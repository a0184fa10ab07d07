"""Accuracy, range, repeatability and isolation, on every back end."""

import dataclasses
import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import octomoe as om
from cases import A8_FORMATS, Case, assert_right, make_case, overall_error, row_errors
from conftest import Backend
from octomoe.bench import data
from octomoe.bench.shapes import SCALES, SHAPES, Shape
from octomoe.weight import FORMATS

FEW_AND_MANY = pytest.mark.parametrize("tokens", [6, 290])


def assert_within_the_promise_of_a8(result, expected):
    errors = row_errors(result, expected)
    assert 0.02 < overall_error(result, expected) < 0.05  # The least shows that it quantised.
    assert errors.quantile(0.99) < 0.08
    assert errors.max() < 0.20


@pytest.mark.parametrize("scales", SCALES)
def test_accuracy(backend, scales):
    shape, device = Shape("small", 8, 8, 2, 256, 256, scales), torch.device(backend.device)
    case = Case(
        data.random_experts(shape, device, backend.precision),
        *data.random_inputs(shape, 300, device)[:3],
    )
    result, expected = case.run(), case.reference()
    if backend.precision == "a16":
        assert row_errors(result, expected).max() < 0.01
    else:
        assert_within_the_promise_of_a8(result, expected)


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "fp8"])
@FEW_AND_MANY
def test_accuracy_of_each_format(backend, format, tokens):
    if backend.precision == "a8" and format not in A8_FORMATS:
        pytest.skip(f"a8 takes no {format} weights")
    shape, device = Shape("small", 8, 8, 2, 512, 256, format=format), torch.device(backend.device)
    x, ids, weights, _ = data.random_inputs(shape, 290, device)
    case = Case(data.random_experts(shape, device, backend.precision), x.float(), ids, weights)
    # The promise of a8 is one of statistics, so small calls are judged together.
    calls = zip(*(tensor.split(tokens) for tensor in (case.x, ids, weights)), strict=True)
    result, expected = torch.cat([Case(case.experts, *call).run() for call in calls]), case.model()
    if case.a8 and format != "int8":
        assert_within_the_promise_of_a8(result, expected)
    else:
        limit = 0.05 if case.a8 else 1e-5 if format == "fp32" else 0.01
        assert row_errors(result, expected).max() < limit


WITH_INTEGER_STREAMS = pytest.mark.parametrize(
    "backend", [Backend("cpu", "a16", isa) for isa in ("avx2", "avx512f")], ids=str, indirect=True
)


@WITH_INTEGER_STREAMS
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("largest", [1.0, 1.98, 1.99, 2.0**-40, 3000.0], ids=str)
def test_16_bit_integer_inputs_keep_more_than_bf16(backend, format, largest):
    """Every eighth input sets its neighbours' unit, from either end of a binade."""
    case = make_case(backend, tokens=2, scales=(1, 32), format=format)
    case.x = case.x.clamp(-3, 3) / 3 * largest
    case.x[:, 3::8] = case.x[:, 3::8].sign() * largest
    result = case.run(out=torch.empty_like(case.x, dtype=torch.float32))
    assert row_errors(result, case.model()).max() < 2.0**-12


@WITH_INTEGER_STREAMS
@pytest.mark.parametrize("sign", [1, -1])
def test_no_integer_input_overflows_at_the_top_of_a_binade(backend, sign):
    """Every quarter of a unit from 1.96 to 2 is the largest of its neighbours once."""
    case = make_case(backend, tokens=1, dtype=torch.float32, scales=(1, 32), format="int4")
    largest = case.x[0, 3::8]
    case.x.clamp_(-1, 1)
    for values in (2 - torch.arange(80 * len(largest)) * 2.0**-16).split(len(largest)):
        largest[:] = sign * values
        assert row_errors(case.run(), case.model()).max() < 1e-5


@WITH_INTEGER_STREAMS
@pytest.mark.parametrize("format", ["fp8", "int4", "nvfp4"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2.0**-12)])
def test_every_count_of_rows_for_one_expert(backend, format, dtype, limit):
    """In one pass, several, and panels. Four-bit rows end after a half and a quarter of a line."""
    sizes = {"experts": 1, "top_k": 1, "hidden": 320, "intermediate": 288}
    for tokens in range(1, 23):
        case = make_case(
            backend, tokens=tokens, dtype=dtype, scales=(1, 32), format=format, **sizes
        )
        result = case.run(out=torch.empty_like(case.x, dtype=torch.float32))
        assert row_errors(result, case.model()).max() < limit, tokens


@FEW_AND_MANY
@pytest.mark.parametrize("exponent", [-45, 45])
def test_intermediates_far_outside_fp16(backend, tokens, exponent):
    case = make_case(backend, tokens=tokens, layout="ungated", activation="relu2")
    down = case.experts.down
    case.x *= 2.0**exponent
    case.change_experts(down=dataclasses.replace(down, scale=down.scale * 2.0 ** (-2 * exponent)))
    assert_right(case)


@FEW_AND_MANY
@pytest.mark.parametrize("exponent", [-45, 45])
def test_fp16_weights_do_not_limit_the_range(backend, tokens, exponent):
    case = make_case(backend, tokens=tokens, format="fp16", layout="ungated", activation="relu2")
    case.x[1::2] *= 2.0**exponent
    assert_right(case)


@FEW_AND_MANY
def test_the_same_call_gives_the_same_bits(backend, tokens):
    case = make_case(backend, tokens=tokens, experts=8, top_k=8, dtype=torch.float32)
    first = case.run()
    threads = torch.get_num_threads()
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert torch.equal(case.run(), first)
    finally:
        torch.set_num_threads(threads)


@FEW_AND_MANY
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", ["fp8", "fp16", "mxfp4", "nvfp4"])
def test_a_bad_token_reaches_no_other(backend, tokens, poison, format):
    case = make_case(backend, tokens=tokens, hidden=208, intermediate=176, format=format)
    clean = case.run()
    case.x[1::3] = poison
    result = case.run()
    assert result[1::3].isnan().all()
    result[1::3] = clean[1::3]
    assert torch.equal(result, clean)


@FEW_AND_MANY
def test_experts_without_tokens_are_never_used(backend, tokens):
    case = make_case(backend, tokens=tokens, experts=8, bias=True, hidden=208, intermediate=176)
    case.ids[:] = torch.tensor([1, 6])
    clean = case.run()
    for weight in (case.experts.gate_up, case.experts.down):
        weight.scale[[0, 2, 3, 4, 5, 7]] = torch.nan
        weight.bias[[0, 2, 3, 4, 5, 7]] = torch.nan
    assert torch.equal(case.run(), clean)


@FEW_AND_MANY
def test_padding_rows_come_out_zero(backend, tokens):
    case = make_case(backend, tokens=tokens)
    case.x[2:] = case.weights[2:] = torch.nan
    live = torch.tensor([2], dtype=torch.int32, device=backend.device)
    result = case.run(live_tokens=live, add=case.x.clone())
    assert result[:2].isfinite().all()
    assert not result[2:].any()


@FEW_AND_MANY
def test_out_may_be_x_or_add(backend, tokens):
    case = make_case(backend, tokens=tokens)
    x, add = case.x.clone(), torch.randn_like(case.x)
    expected = case.run(add=add)
    assert torch.equal(case.x, x)

    wide = torch.cat([x, add], dim=1)
    case.x, out = wide.chunk(2, dim=1)
    assert case.run(add=out, out=out) is out
    assert torch.equal(wide, torch.cat([x, expected], dim=1))
    assert torch.equal(case.run(add=add, out=case.x), expected)


@FEW_AND_MANY
def test_moe_has_the_bits_of_the_two_steps(backend, tokens):
    case = make_case(backend, tokens=tokens, experts=8)
    router = om.Router(3, score="sigmoid", groups=4, top_groups=2, scale=2.5)
    logits = torch.randn(2, tokens // 2, 8, device=backend.device)
    x = case.x.unflatten(0, (2, -1))
    ids, weights = router(logits)
    chosen = torch.empty_like(ids, dtype=torch.int64)
    result = om.moe(x, logits, router, case.experts, scale=0.5, ids_out=chosen)
    assert result.shape == x.shape
    assert torch.equal(result, case.experts(x, ids, weights, scale=0.5))
    assert torch.equal(chosen, ids.long())


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "fp32"])
def test_a_workspace_serves_any_smaller_batch(device, format):
    experts = make_case(
        Backend(device, "auto"), hidden=7168, intermediate=128, format=format
    ).experts
    tokens = sorted({int(1.3**power) for power in range(73)})
    sizes = [experts.workspace_bytes(count, 8) for count in tokens]
    assert sizes == sorted(sizes)
    assert sizes[-1] < 3 << 30


@pytest.mark.slow
def test_131072_tokens_of_deepseek_within_3_gib(device):
    shape, tokens = SHAPES["deepseek-tp8"], 131_072
    experts = data.random_experts(shape, torch.device(device))
    assert experts.workspace_bytes(tokens, shape.top_k) < 3 << 30
    inputs = data.random_inputs(shape, tokens, torch.device(device))[:3]
    result = Case(experts, *inputs).run()
    some = slice(None, None, 16383)
    case = Case(experts, *(tensor[some] for tensor in inputs))
    case.change_experts(precision=experts.explain(tokens, shape.top_k).precision)
    assert result.isfinite().all()
    assert_right(case, result[some])


def test_running_out_of_memory_spoils_nothing(device):
    case = make_case(
        Backend(device, "auto"), tokens=1, experts=1, top_k=1, hidden=131_072, intermediate=16
    )
    inputs = case.x, case.ids, case.weights
    before, expected = case.x.clone(), case.run()
    with pytest.raises(RuntimeError, match="allocate"):
        case.experts(*(tensor.expand(2**31 - 1, -1) for tensor in inputs))
    assert torch.equal(case.x, before)
    assert torch.equal(case.experts(*inputs), expected)


@pytest.mark.parametrize("tokens", [3, 290])
def test_a_layer_and_its_calls_leave_no_memory_behind(cuda, tokens):
    gc.collect()
    before = torch.cuda.memory_allocated()
    case = make_case(Backend(cuda, "auto"), tokens=tokens)
    case.experts(case.x, case.ids, case.weights)
    om.moe(case.x, torch.randn(tokens, 4, device=cuda), om.Router(2), case.experts)
    assert torch.cuda.memory_allocated() > before
    del case
    assert torch.cuda.memory_allocated() == before


def test_a_batch_past_the_limit_is_refused_before_its_result_is_made():
    case = make_case(Backend("cpu", "auto"), tokens=1)
    with pytest.raises(
        ValueError, match="tokens is 1099511627776, but must be from 0 to 1073741823"
    ):
        case.experts(*(tensor.expand(2**40, -1) for tensor in (case.x, case.ids, case.weights)))


def test_calls_may_overlap_from_several_threads(backend):
    cases = [make_case(backend, tokens=tokens) for tokens in (2, 7, 40, 150)]
    expected = [case.run() for case in cases]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda case: case.experts(case.x, case.ids, case.weights), cases * 3)
    assert all(map(torch.equal, results, expected * 3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang():
    case = make_case(Backend("cpu", "auto"))
    expected = case.run()
    out = torch.zeros_like(expected).share_memory_()
    call = {"args": (case.x, case.ids, case.weights), "kwargs": {"out": out}}
    child = multiprocessing.get_context("fork").Process(target=case.experts, daemon=True, **call)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert torch.equal(out, expected)


def test_backward_raises(device):
    case = make_case(Backend(device, "auto"))
    logits = torch.randn(5, 4, device=device, requires_grad=True)
    results = [om.Router(2)(logits)[1], om.moe(case.x, logits, om.Router(2), case.experts)]
    case.x.requires_grad_()
    for result in [*results, case.run()]:
        with pytest.raises(RuntimeError, match="inference only"):
            result.sum().backward()
    with torch.no_grad():
        assert not case.run().requires_grad
