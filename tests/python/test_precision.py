"""Which activations each `precision` runs with, beside each format."""

import pytest
import torch

import model
from cases import A8_FORMATS, assert_right, make_case, overall_error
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
def test_four_bit_a8_takes_fp8_x_as_it_is(device, format, tokens):
    """Rounding it again, with a scale for each 128 columns, would move the result by about 5%."""
    description = {"format": format, "scales": (1, 128), "layout": "ungated", "activation": "relu2"}
    case = make_case(Backend(device, "a8"), tokens=tokens, **description)
    case.x = (case.x * 16).to(model.FP8)
    case.options["x_scale"] = torch.tensor(1 / 16, device=device)
    assert case.a8
    result = case.run()
    assert_right(case, result)
    rounded_again = model.layer(case.experts, case.x.float() / 16, case.ids, case.weights, a8=True)
    assert overall_error(result, rounded_again) > 0.03
