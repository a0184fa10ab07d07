"""Which activations each `precision` runs with, beside each format."""

import pytest
import torch

import model
from cases import A8_FORMATS, assert_right, make_case, overall_error, row_errors
from conftest import Backend
from octomoe.weight import FORMATS

FEW_AND_MANY = pytest.mark.parametrize("tokens", [2, 600])


@FEW_AND_MANY
@pytest.mark.parametrize("format", FORMATS)
def test_fast_runs_what_explain_says(device, format, tokens):
    case = make_case(Backend(device, "fast"), tokens=tokens, format=format, scales=(1, 128))
    ran = case.experts.explain(tokens, 2).precision
    assert ran in (("a16", "a8") if device == "cuda" and format in A8_FORMATS else ("a16",))
    assert_right(case)


@pytest.mark.parametrize("format", model.FOUR_BIT)
def test_auto_never_rounds_activations_beside_four_bit_weights(device, format):
    experts = make_case(Backend(device, "auto"), format=format, scales=(1, 128)).experts
    assert {experts.explain(tokens, 2).precision for tokens in (1, 64, 8192)} == {"a16"}


@FEW_AND_MANY
@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_four_bit_a8_keeps_fp8_x_under_powers_of_two(device, format, tokens):
    """Rounding it again under any other scale would move the result by about 5%."""
    description = {"format": format, "scales": (1, 128), "layout": "ungated", "activation": "relu2"}
    case = make_case(Backend(device, "a8"), tokens=tokens, **description)
    case.x, case.options["x_scale"] = model.quantize_rows(case.x, format)
    values = model.dequantize_rows(case.x, case.options["x_scale"])
    assert torch.equal(model.dequantize_rows(*model.quantize_rows(values, format)), values)
    assert case.a8
    assert_right(case)


@pytest.mark.parametrize(("format", "scales"), [("mxfp4", (1, 32)), ("int4", (1, 128))])
def test_four_bit_a8_keeps_its_promise_on_the_longest_rows(cuda, format, scales):
    """FP8 tensor cores keep about 14 bits of a sum, so the error grows with a row's length."""
    sizes = {"tokens": 768, "experts": 2, "top_k": 1, "hidden": 8192, "intermediate": 8192}
    case = make_case(Backend(cuda, "fast"), format=format, scales=scales, **sizes)
    assert case.a8
    result, expected = case.run(), case.model()
    assert overall_error(result, expected) < 0.05
    assert row_errors(result, expected).quantile(0.99) < 0.08
