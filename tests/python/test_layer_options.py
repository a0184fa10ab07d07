"""om.Layer, built by hand. test_families.py has each option against the models that need it."""

import dataclasses
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import octomoe as om
from models import error_of

EXPERTS, HIDDEN = 4, 256


def experts(count, hidden=HIDDEN, gain=1):
    gate_up, down = torch.randn(count, 512, hidden), torch.randn(count, hidden, 256)
    return om.Experts((gate_up / hidden**0.5).bfloat16(), (down * gain / 16).bfloat16())


def layer_with(rows=EXPERTS, **options):
    options = {"router": om.Router(2), "experts": experts(EXPERTS)} | options
    return om.Layer(torch.randn(rows, HIDDEN) / 16, **options)


def norm(*shape):
    return om.Norm(torch.rand(shape) + 0.5)


def with_everything():
    return layer_with(
        EXPERTS + 2,
        experts=experts(EXPERTS, 320),
        shared=experts(1),
        selector=om.Router(2, score="none", bias=torch.randn(EXPERTS + 2)),
        logit_cap=2.0,
        expert_scale=torch.rand(EXPERTS + 2) + 0.5,
        zero_experts=2,
        shared_gate=torch.randn(HIDDEN) / 16,
        shared_scale=0.7,
        latent=om.Latent(torch.randn(320, HIDDEN) / 16, torch.randn(HIDDEN, 320) / 16),
        norms=om.Norms(
            **{place: norm(HIDDEN) for place in ("router", "shared", "output")},
            input=norm(320),
            expert=norm(EXPERTS + 2, 320),
            sum=norm(320),
        ),
        output_bias=torch.randn(HIDDEN),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_all_options_together(device, dtype):
    layer, x = with_everything(), torch.randn(20, HIDDEN).to(dtype)

    def rms(place, values, ids=...):
        gain = getattr(layer.norms, place).gain[ids]
        return values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain

    def slots(own, values, ids):
        return om.reference(own, values, ids, torch.ones(ids.shape), combine=False).float()

    logits = 2 * (rms("router", x.float()) @ layer.router_weight.T / 2).tanh()
    ids = (logits + layer.selector.bias).topk(2).indices
    weights = logits.gather(1, ids).softmax(1) * layer.expert_scale[ids]
    z = rms("input", x.float() @ layer.latent.down.T)
    each = rms("expert", slots(layer.experts, z, ids), ids)
    each = torch.where((ids >= EXPERTS)[..., None], z[:, None], each)
    routed = rms("sum", (each * weights[..., None]).sum(1)) @ layer.latent.up.T
    shared = rms("shared", slots(layer.shared, x, 0 * ids[:, :1])[:, 0])
    shared *= 0.7 * (x.float() @ layer.shared_gate).sigmoid()[:, None]
    expected = rms("output", routed + shared + layer.output_bias)

    with torch.autocast(device):
        result = layer.to(device)(x.to(device))
    assert result.dtype == dtype
    assert error_of(result, expected) < 0.01
    assert layer(x[:0].to(device)).shape == (0, HIDDEN)
    assert error_of(layer(x[0].to(device)), expected[0]) < 0.01


@pytest.mark.parametrize("place", ["expert", "sum", "output"])
def test_fp16_does_not_overflow_before_a_norm(device, place):
    layer = layer_with(experts=experts(EXPERTS, gain=1e6), norms=om.Norms(**{place: norm(HIDDEN)}))
    x = torch.randn(5, HIDDEN, dtype=torch.float16, device=device)
    assert error_of(layer.to(device)(x), layer(x.float())) < 0.01


def made_invariant(layer):
    for name in ("experts", "shared"):
        setattr(layer, name, dataclasses.replace(getattr(layer, name), batch_invariant=True))
    return layer


def with_a_gate():
    return layer_with(router=om.Router(4), shared=experts(1), shared_gate=torch.randn(HIDDEN) / 16)


@pytest.mark.parametrize("make", [with_a_gate, with_everything])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_invariant_experts_make_the_layer_invariant(device, make, dtype):
    layer, x = make().to(device), torch.randn(300, HIDDEN, dtype=dtype, device=device)
    x[5], x[6] = 0, x[6] * 2.0**-140
    usual, (_, weights) = layer(x), layer.route(x)
    result = made_invariant(layer)(x)
    assert error_of(result.flatten(), usual.flatten()) < 0.01
    torch.testing.assert_close(layer.route(x)[1], weights, rtol=0, atol=1e-5)
    for size in (1, 7, 100):
        assert torch.equal(torch.cat([layer(part) for part in x.split(size)]), result)
    assert torch.equal(layer(x[9]), result[9])
    assert layer(x[:0]).shape == (0, HIDDEN)


def test_an_invariant_layer_compiles(device):
    layer = made_invariant(with_everything().to(device))
    x = torch.randn(5, HIDDEN, device=device)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))


@pytest.mark.parametrize("assign", [False, True])
def test_every_options_tensors_are_in_the_state_dict(assign):
    first, second, x = with_everything(), with_everything(), torch.randn(5, HIDDEN)
    first.load_state_dict(second.state_dict(), assign=assign)
    assert torch.equal(first(x), second(x))


def test_backward_raises():
    result = with_everything()(torch.randn(5, HIDDEN, requires_grad=True))
    with pytest.raises(RuntimeError, match="inference only"):
        result.sum().backward()


def test_a_gated_shared_expert_keeps_the_fused_call(monkeypatch):
    layer = layer_with(shared=experts(1), shared_gate=torch.randn(HIDDEN), logit_cap=3.0)
    monkeypatch.setattr(om.Router, "__call__", lambda *_: pytest.fail("routed apart"))
    assert layer(torch.randn(3, HIDDEN)).isfinite().all()


@pytest.mark.parametrize("name", ["biased", "by_token"])
def test_a_state_dict_of_the_first_release(name):
    stored = load_file(Path(__file__).parent / "stored/layer.safetensors")

    def fp8(count):
        gate, up, down = (om.quantize(torch.ones(count, 16, 16), "fp8", (8, 8)) for _ in range(3))
        return om.Experts((gate, up), down)

    if name == "biased":
        router = om.Router(2, score="sigmoid", bias=torch.zeros(4))
        options = {"router_bias": torch.zeros(4), "shared": fp8(1)}
    else:
        router, options = om.Router(2), {"token_experts": torch.zeros(5, 2, dtype=torch.int64)}
    layer = om.Layer(torch.zeros(4, 16), router, fp8(4), **options)
    own = {key.partition("/")[2]: stored[key] for key in stored if key.startswith(f"{name}/")}
    layer.load_state_dict(own)
    # The file's results are one CPU's, and another may round its activations to BF16.
    assert error_of(layer(stored["x"], stored["input_ids"]), stored[f"{name}.result"]) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selector": om.Router(3)}, "selector has top_k=3, but must have the router's, 2"),
        ({"selector": "sigmoid"}, "selector is a str"),
        ({"selector": om.Router(2), "router": om.Router(2, groups=2)}, "but selector chooses"),
        ({"logit_cap": 0}, "logit_cap is 0, but must be positive"),
        ({"expert_scale": torch.ones(3)}, r"expert_scale has shape \[3\], but must be \[4\]"),
        ({"zero_experts": 1}, "zero_experts is 1, but must be from 0 to 0"),
        ({"shared_gate": torch.ones(HIDDEN)}, "it needs shared"),
        ({"shared_scale": torch.inf}, "shared_scale is inf"),
        ({"latent": om.Latent(torch.ones(8, 8), torch.ones(8, 8))}, "latent.down has shape"),
        ({"norms": om.Norms(sum=norm(4, HIDDEN))}, r"norms.sum.gain has shape \[4, 256\]"),
        ({"norms": om.Norms(expert=norm(HIDDEN)), "weight_on": "input"}, "must be 'output' with"),
        ({"norms": norm(HIDDEN)}, "norms is a Norm, but must be of type octomoe.Norms"),
        ({"output_bias": torch.ones(HIDDEN, device="meta")}, "output_bias is on meta"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_with(**options)


def test_bad_stages():
    with pytest.raises(ValueError, match="eps is 0, but"):
        om.Norm(torch.ones(4), eps=0)
    with pytest.raises(TypeError, match="router is a Tensor"):
        om.Norms(router=torch.ones(4))
    with pytest.raises(TypeError, match=r"up has dtype torch\.int8"):
        om.Latent(torch.ones(4, 4), torch.ones(4, 4, dtype=torch.int8))
    with pytest.raises(TypeError, match=r"x has dtype torch\.int64"):
        with_everything()(torch.ones(2, HIDDEN, dtype=torch.int64))
