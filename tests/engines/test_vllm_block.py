"""vLLM's layer with its own router and shared expert, and under VLLM_BATCH_INVARIANT."""

import vllm_setup  # isort: skip (it must come before vLLM)

import pytest
import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.utils.torch_utils import set_default_torch_dtype

import octomoe as om
from cases import row_errors
from octomoe.bench.peers.vllm_layer import NoModel
from stored import random_experts
from vllm_layers import DEVICE, captured, forward, loaded_layer, needs_gpu, quantization_of

pytest_plugins = ["vllm_layers"]
pytestmark = pytest.mark.usefixtures("config")


def shared_mlp(config, kind, shared, *, gated):
    _, hidden, width = shared.down.shape
    object.__setattr__(config, "model_config", NoModel())  # FP8 linear layers ask for its dtype.
    sizes = (hidden, width, "silu", quantization_of(kind), False)
    with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
        gate = ReplicatedLinear(hidden, 1, bias=False)
        gate.weight.data.normal_(std=hidden**-0.5)
        mlp = Qwen3MoeMLP(*sizes, expert_gate=gate) if gated else DeepseekV2MLP(*sizes)
    for linear, parts in ((mlp.gate_up_proj, shared.gate_up), (mlp.down_proj, [shared.down])):
        linear.weight.data.copy_(torch.cat([part.data[0] for part in parts]))
        if shared.down.scale is not None:
            linear.weight_scale_inv.data.copy_(torch.cat([part.scale[0] for part in parts]).abs())
        linear.quant_method.process_weights_after_loading(linear)
    object.__setattr__(config, "model_config", None)
    return mlp


def as_held(mlp):
    """For DeepGEMM, vLLM may round FP8 weights again as it loads them."""
    weights = [
        om.Weight(linear.weight.data[None].cpu(), scale.data[None].cpu(), block=(128, 128))
        if (scale := getattr(linear, "weight_scale_inv", None)) is not None
        else linear.weight.data[None].cpu()
        for linear in (mlp.gate_up_proj, mlp.down_proj)
    ]
    return om.Experts(*weights)


@needs_gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("kind", "shared_kind"),
    [("fp8 block", "fp8 block"), ("bf16", "bf16"), ("awq", "bf16")],
)
def test_a_few_tokens_take_the_whole_block(config, kind, shared_kind, gated):
    experts, shared = random_experts(kind, 8), random_experts(shared_kind, 1, intermediate=384)
    mlp, dtype = (
        shared_mlp(config, shared_kind, shared, gated=gated),
        None if gated else torch.float32,
    )
    with torch.device(DEVICE):
        gate = GateLinear(256, 8, out_dtype=dtype, params_dtype=torch.bfloat16)
    gate.weight.data.copy_(torch.randint(-9, 10, (8, 256)) / 64)
    layer = loaded_layer(
        kind,
        experts,
        gate=gate,
        shared_experts=mlp,
        routed_scaling_factor=2.5,
        routed_scale_mode=RoutedScaleMode.OUTPUT,
    )
    calls = []
    mlp.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))

    for tokens in (1, 16, 17) if shared_kind == "bf16" else (1, 16):
        x = (torch.randint(-9, 10, (tokens, 256)) / 4).bfloat16()  # The logits' sums are exact.
        logits = (x.float() @ gate.weight.cpu().float().T).to(dtype or x.dtype)
        ids, weights = om.Router(2, scale=2.5)(logits)
        factors = torch.ones(tokens, 1)
        if gated:
            factors = (x.float() @ mlp.expert_gate.weight.cpu().float().T).sigmoid().detach()
        expected = om.reference(experts, x, ids, weights)
        expected += om.reference(as_held(mlp), x, 0 * ids[:, :1], factors)
        with torch.inference_mode():
            assert row_errors(forward(layer, config, x, x), expected).max() < 0.01
            assert row_errors(captured(layer, config, x, x)(), expected).max() < 0.01
    assert set(calls) == ({17} if shared_kind == "bf16" else set())


@pytest.mark.parametrize("kind", ["bf16", "fp8 block", "awq"])
def test_batch_invariance(config, monkeypatch, kind):
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True, raising=False)
    layer = loaded_layer(kind, random_experts(kind, 8))
    x, logits = torch.randn(700, 256).bfloat16(), torch.randn(700, 8)
    whole = forward(layer, config, x, logits)
    for count in (1, 5, 16, 40, 150):
        assert torch.equal(forward(layer, config, x[:count], logits[:count]), whole[:count])
    routed = layer.routed_experts
    quantises = kind == "fp8 block" and vllm_setup.DEVICE == "cuda"
    assert routed.quant_method.experts(routed).precision == ("a8" if quantises else "a16")
