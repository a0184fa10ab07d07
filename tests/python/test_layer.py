"""Every back end, and the reference, against the independent model."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import octomoe as om
from cases import A8_FORMATS, assert_right, make_case, overall_error, row_errors
from conftest import Backend
from octomoe import _native
from variants import VARIANTS


# The reference takes an expert's slots 64 at a time.
@pytest.mark.parametrize("tokens", [5, 170], ids=["few", "many_slots"])
@pytest.mark.parametrize("name", VARIANTS)
def test_reference_matches_the_model(name, tokens):
    case = VARIANTS[name](Backend("cpu", "a16"), tokens=tokens)
    # Both are FP64, but the activation's numbers are FP32 in the reference.
    assert row_errors(case.reference(), case.model()).max() < 1e-7


# Three tokens take the kernels for few rows. 290 give an expert one full tile and a remainder.
@pytest.mark.parametrize("tokens", [3, 290])
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(backend, name, tokens):
    assert_right(VARIANTS[name](backend, tokens=tokens))


# The busiest expert raises the mean, which decides whether GPU blocks work in pairs.
@pytest.mark.parametrize("busiest", [1153, 2305])
def test_every_row_count_of_an_expert(backend, busiest):
    counts = torch.tensor(
        [
            *range(10),
            15,
            16,
            17,
            31,
            32,
            33,
            40,
            41,
            56,
            57,
            63,
            64,
            65,
            96,
            97,
            127,
            128,
            129,
            busiest,
        ]
    )
    ids = torch.repeat_interleave(counts)
    case = make_case(backend, tokens=len(ids), experts=len(counts), top_k=1)
    case.ids = ids[torch.randperm(len(ids)), None].to(backend.device)
    assert_right(case)


STORED = {
    "bf16": {"format": "bf16"},
    "fp8": {},
    "int8": {"format": "int8", "scales": "channel"},
    "uint8_with_zeros": {"format": "uint8", "scales": (1, 128), "zero": "each"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "int4_group_16": {"format": "int4", "scales": (1, 16)},
    "int4": {"format": "int4", "scales": (1, 32)},
    "int4_with_zeros": {"format": "int4", "scales": (1, 64), "zero": "each"},
}


@pytest.mark.parametrize("name", STORED)
def test_each_small_row_count_in_each_format(backend, name):
    ids = torch.repeat_interleave(torch.arange(26))
    sizes = {"hidden": 416, "intermediate": 166}
    case = make_case(backend, tokens=len(ids), experts=26, top_k=1, **sizes, **STORED[name])
    case.ids = ids[:, None].to(backend.device)
    assert_right(case)


@pytest.mark.parametrize("layout", ["gate_up", "interleaved"])
@pytest.mark.parametrize("scales", [(1, 32), (1, 128), (8, 128), "channel"], ids=str)
@pytest.mark.parametrize(("format", "codes"), [("int4", 16), ("uint8", 256)])
def test_zero_points_may_be_any_code(backend, format, codes, scales, layout):
    case = make_case(backend, hidden=672, format=format, scales=scales, layout=layout)

    def with_zeros(weight):
        zero = torch.randint_like(weight.scale, codes, dtype=torch.uint8)
        return dataclasses.replace(weight, zero=zero)

    case.change_experts(
        gate_up=with_zeros(case.experts.gate_up), down=with_zeros(case.experts.down)
    )
    assert_right(case)


# The scales of 16 rows fill a CPU thread's scratch at about these sizes, beside its inputs.
@pytest.mark.parametrize(("tokens", "hidden"), [(20, 6656), (20, 6784), (4, 16384), (1, 40960)])
def test_long_rows_with_a_scale_for_16_columns(backend, tokens, hidden):
    sizes = {"tokens": tokens, "hidden": hidden, "intermediate": 32, "experts": 1, "top_k": 1}
    assert_right(make_case(backend, format="nvfp4", **sizes))


# A CPU thread's scratch is full at about these sizes, with its inputs, scales and zero points.
@pytest.mark.parametrize(("tokens", "hidden"), [(20, 7296), (20, 7424), (17, 8576), (5, 23296)])
def test_long_rows_with_a_zero_point_for_each_group(backend, tokens, hidden):
    sizes = {"tokens": tokens, "hidden": hidden, "intermediate": 32, "experts": 1, "top_k": 1}
    assert_right(make_case(backend, format="int4", scales=(1, 32), zero="each", **sizes))


@pytest.mark.parametrize(
    ("format", "group", "fine"),
    [
        ("fp8", 128, False),
        ("fp8", 32, True),
        ("int4", 16, False),
        ("int4", 8, True),
        ("nvfp4", 16, False),
    ],
)
def test_bf16_kernels_leave_the_fewest_rows_with_fine_scales_to_fp32(format, group, fine):
    case = make_case(Backend("cpu", "a16"), tokens=2, format=format, scales=(1, group))
    kernel = case.experts.explain(3, 2).kernel
    if not kernel.endswith("bf16"):
        pytest.skip("this CPU has no fast BF16 products")
    assert case.experts.explain(2, 2).kernel == ("cpu_avx512" if fine else kernel)
    assert_right(case)


def test_amx_multiplies_all_but_the_fewest_rows_of_int8_as_integers():
    if _native.cpu_isa() != "amx":
        pytest.skip("this CPU has no amx")
    case = make_case(Backend("cpu", "a8"), tokens=2, format="int8")
    few, more = (case.experts.explain(tokens, 2).kernel for tokens in (2, 3))
    assert (few, more) == ("cpu_amx_bf16", "cpu_amx_int8")
    assert_right(case)


@pytest.mark.parametrize("tokens", [3, 30, 90, 300])
@pytest.mark.parametrize("layout", ["gate_up", "ungated"])
def test_fp16_keeps_its_precision(backend, tokens, layout):
    """A CPU rounds only the output, by at most 2^-11. A GPU rounds h and the partial results too,
    each time by 0.02% on average. One rounding to BF16 would be 0.17%."""
    case = make_case(backend, tokens=tokens, layout=layout, format="fp16", dtype=torch.float16)
    result, expected = case.run(), case.reference()
    assert overall_error(result, expected) < 2**-11
    assert row_errors(result, expected).max() < (2**-11 if backend.device == "cpu" else 2**-10)


def test_the_most_experts_and_the_largest_top_k(backend):
    case = make_case(backend, tokens=3, experts=4096, top_k=64, hidden=32, intermediate=16)
    case.ids[0, 0] = 4095
    assert_right(case)


def test_long_batches_run_in_chunks(backend):
    case = make_case(
        backend, tokens=4200, experts=2, total=64, top_k=64, hidden=64, intermediate=64
    )
    case.options["live_tokens"] = torch.tensor(4150, dtype=torch.int32, device=backend.device)
    assert case.experts.explain(4200, 64).chunk_tokens < 4150
    assert_right(case)

    router, logits = om.Router(64), torch.randn(4200, 64, device=backend.device)
    case.ids, case.weights = router(logits)
    chosen = torch.empty_like(case.ids)
    assert torch.equal(
        om.moe(case.x, logits, router, case.experts, ids_out=chosen, **case.options), case.run()
    )
    assert torch.equal(chosen, case.ids)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    tokens=st.integers(1, 200),
    experts=st.integers(2, 9),
    sizes=st.tuples(st.integers(8, 40), st.integers(8, 40)),
    unit=st.sampled_from([16, 16, 13]),
    layout=st.sampled_from(["gate_up", "up_gate", "interleaved", "ungated"]),
    scales=st.sampled_from([(128, 128), (64, 128), (1, 64), "channel", "tensor"]),
    bias=st.booleans(),
    data=st.data(),
)
def test_random_layers_and_calls(backend, tokens, experts, sizes, unit, layout, scales, bias, data):
    torch.manual_seed(tokens)
    formats = ["fp8", *A8_FORMATS] + ["bf16", "fp16", "uint8", "nvfp4"] * (
        backend.precision == "a16"
    )
    format = data.draw(st.sampled_from(formats))
    hidden, intermediate = (size * unit + size * unit % 2 * format.endswith("4") for size in sizes)
    case = make_case(
        backend,
        tokens=tokens,
        experts=experts,
        hidden=hidden,
        intermediate=intermediate,
        layout=layout,
        scales=scales,
        bias=bias,
        format=format,
        zero=data.draw(st.sampled_from([None, "each"])) if format in ("uint8", "int4") else None,
        row_padding=data.draw(st.sampled_from([0, 16, 5])),
        dtype=data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
    )
    shape = (tokens, data.draw(st.integers(1, 5)))
    case.ids = torch.randint(-1, experts + 1, shape, device=backend.device)
    case.weights = torch.rand(shape, device=backend.device) + 0.5
    case.x = torch.cat([case.x, case.x], dim=1)[:, :hidden]
    options = {
        "scale": st.just(-2.0),
        "weight_on": st.sampled_from(["input", "gate_up"]),
        "combine": st.booleans(),
        "live_tokens": st.integers(0, tokens).map(lambda live: case.ids.new_tensor(live).int()),
    }
    case.options = data.draw(st.fixed_dictionaries({}, optional=options))
    assert_right(case)
