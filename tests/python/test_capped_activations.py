"""situ and the capped squared ReLU, one value at a time."""

import math

import pytest
import torch

import model
import octomoe as om
from cases import unscaled

SITU = om.Activation("situ", gate_cap=4.0, up_cap=25.0)
RELU2 = om.Activation("relu2", gate_cap=3.0)
FEW_AND_MANY = pytest.mark.parametrize("copies", [1, 40])


def activated(backend, activation, inputs, *, copies=1, weight=unscaled):
    """An expert for each (g, u) or (g,), which are its biases, and `copies` tokens for each."""
    device, inputs = backend.device, torch.as_tensor(inputs, dtype=torch.float32)
    count, halves = inputs.shape
    bias = inputs.to(device).repeat_interleave(128, 1)
    experts = om.Experts(
        weight(torch.zeros(count, halves * 128, 128, device=device), bias=bias),
        weight(torch.eye(128, device=device).repeat(count, 1, 1)),
        layout="gate_up" if halves == 2 else "ungated",
        activation=activation,
        precision=backend.precision,
    )
    ids = torch.arange(count, device=device).repeat(copies)[:, None]
    return experts(torch.ones(len(ids), 128, device=device), ids, 0 * ids + 1.0)[:count, 0].tolist()


@FEW_AND_MANY
def test_the_published_values_of_situ(backend, copies):
    result = activated(backend, SITU, [(-2, 3), (1, -1), (10, 100)], copies=copies)
    # The tolerance, here and below, is one rounding to BF16.
    assert result == pytest.approx([-0.657874, -0.715818, 98.590782], rel=2**-8)


@FEW_AND_MANY
def test_infinities_reach_the_caps_and_nan_stays(backend, copies):
    inf, nan = math.inf, math.nan
    pairs = [(inf, inf), (inf, -inf), (-inf, inf), (3e38, -3e38), (nan, 1), (1, nan)]
    assert activated(backend, SITU, pairs, copies=copies) == pytest.approx(
        [100, -100, 0, -100, nan, nan], rel=2**-8, nan_ok=True
    )
    assert activated(backend, RELU2, [(inf,), (-inf,), (nan,)], copies=copies) == pytest.approx(
        [9, 0, nan], rel=2**-8, nan_ok=True
    )


@pytest.mark.parametrize(
    "activation",
    [SITU, RELU2, om.Activation("situ", gate_cap=1e30), om.Activation("relu2", gate_cap=1e-6)],
    ids=["situ", "relu2", "huge_cap", "tiny_cap"],
)
def test_fp32_keeps_its_relative_accuracy_down_to_zero(backend, activation):
    """Three factors, each good to about 1e-6. A tanh made from an exponential alone would have no
    right digit at the least of these."""
    if backend.precision == "a8":
        pytest.skip("a8 takes no fp32 weights")
    sizes = torch.cat([torch.logspace(-12, 0, 25), torch.linspace(1, 8, 57)])
    gate = torch.cat([sizes, -sizes])
    up = 5 * gate[torch.randperm(len(gate))] if activation.kind == "situ" else None
    inputs = gate[:, None] if up is None else torch.stack([gate, up], 1)
    expected = model.activate(activation, 0, gate.double(), up if up is None else up.double())
    result = activated(backend, activation, inputs, weight=om.Weight)
    assert result == pytest.approx(expected.tolist(), rel=3e-6, abs=0)
