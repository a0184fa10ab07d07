"""SGLang's own MoE layer calling octomoe through the plugin, and the adapters with its types."""

import inspect
import logging
import os
import subprocess
import sys

import pytest
import torch
from sglang.srt import distributed
from sglang.srt.layers import moe
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_exec, get_lora, publish
from sglang.srt.server_args import ServerArgs

import octomoe as om
from adapters import engine_case, gpt_oss, tensors
from cases import assert_right, row_errors
from octomoe.compat import sglang as ours
from stored import KINDS, PROJECTIONS, assert_as_stored, random_experts, tensors_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", autouse=True)
def _engine(tmp_path_factory):
    os.environ |= {"OCTOMOE_SGLANG": "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
    load_plugins()
    publish(ServerArgs(model_path="dummy", device=DEVICE), role="test", ranks=SpawnRanks(0))
    store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
    distributed.init_distributed_environment(1, 0, store, 0, "gloo" if DEVICE == "cpu" else "nccl")
    distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def _seeded_and_logged(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "sglang")


def new_layer(kind, experts, **options):
    described = KINDS[kind].config if isinstance(kind, str) else kind
    quantization = described and get_quantization_config(described["quant_method"]).from_config(
        dict(described)
    )
    options = {"top_k": 2, "params_dtype": torch.bfloat16, "prefix": "layers.0.experts"} | options
    with torch.device(DEVICE):
        return FusedMoE(
            len(experts.down.data), *experts.down.shape[1:], 0, quant_config=quantization, **options
        )


def loaded(kind, experts, **options):
    layer = new_layer(kind, experts, **options)
    for expert, projection, name, tensor in tensors_of(kind, experts):
        shard = PROJECTIONS[projection]
        name = f"{'w2' if shard == 'w2' else 'w13'}_{name}"
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def assert_layer(layer, experts, **options):
    """At this size activations stay 16-bit, and so the promise is 1% in every row."""
    x, logits = torch.randn(7, 256).bfloat16(), torch.randn(7, 4)
    ids, weights = om.Router(2)(logits)
    ids[3, 0] = -1
    expected = om.reference(experts, x, ids, weights, **options)
    chosen = StandardTopKOutput(*(tensor.to(DEVICE) for tensor in (weights, ids, logits)))
    assert row_errors(layer(x.to(DEVICE), chosen), expected).max() < 0.01


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"compressed int8", "fp8 with biases"}))
def test_weights_stay_as_they_were_stored(caplog, kind):
    experts = random_experts(kind)
    layer = loaded(kind, experts)
    assert "octomoe takes layers.0.experts" in caplog.text
    assert_as_stored(layer, experts)
    assert_layer(layer, experts)


def test_int8(caplog, monkeypatch):
    monkeypatch.setitem(
        KINDS, "int8", KINDS["compressed int8"]._replace(config={"quant_method": "w8a8_int8"})
    )
    experts = random_experts("int8")
    assert_layer(loaded("int8", experts), experts)
    assert "octomoe takes layers.0.experts: torch.int8" in caplog.text


def test_17_the_routed_scale_applies_once():
    """On a GPU SGLang's models leave it to the layer, and on a CPU they apply it themselves."""
    experts = random_experts("fp8 block")
    layer = loaded("fp8 block", experts, routed_scaling_factor=2.5)
    assert_layer(layer, experts, scale=2.5 if DEVICE == "cuda" else 1.0)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu"}, "gelu"),
        ({"swiglu_limit": 0.5}, om.Activation("silu", limit=0.5)),
        (
            {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False},
            gpt_oss(limit=1),
        ),
    ],
)
def test_activations(options, activation):
    experts = random_experts("bf16", activation=activation)
    assert_layer(loaded("bf16", experts, **options), experts)


@pytest.mark.parametrize(
    ("kind", "options", "server", "reason"),
    [
        ("bf16", {"activation": "situ"}, {}, "activation is 'situ'"),
        ("bf16", {}, {"enable_lora": True}, "LoRA is enabled"),
        ("bf16", {}, {"enable_deterministic_inference": True}, "deterministic inference"),
        ({"quant_method": "w8a8_fp8"}, {}, {}, "the plugin does not read the weights of W8A8FP8"),
    ],
)
def test_a_layer_that_is_left_says_why(caplog, kind, options, server, reason):
    settings = get_lora() if "enable_lora" in server else get_exec().deterministic
    with settings.override(**server):
        layer = new_layer(kind, random_experts("bf16"), **options)
    assert f"octomoe leaves layers.0.experts to the engine: {reason}" in caplog.text
    assert "apply" not in vars(layer.quant_method)


def test_it_is_inert_until_switched_on():
    script = (
        "from sglang.srt.plugins import HookRegistry, load_plugins; import sys; load_plugins();"
        "assert 'octomoe.integrations.sglang' in sys.modules; assert not HookRegistry._hooks"
    )
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"OCTOMOE_SGLANG": ""}, check=True
    )
    assert hasattr(FusedMoE.__init__, "__wrapped__")


@pytest.mark.parametrize("name", ["fused_experts", "fused_moe", "fused_experts_impl"])
def test_our_arguments_come_in_its_order(name):
    theirs, own = (
        list(inspect.signature(getattr(module, name)).parameters) for module in (fused_moe, ours)
    )
    assert own[: len(theirs)] == theirs


def test_the_adapter_takes_its_own_config():
    """With which no_combine gives unweighted slots."""
    case, given = engine_case(DEVICE)
    x, w1, w2, weights, ids = tensors(case)
    config = moe.MoeRunnerConfig(inplace=False, no_combine=True)
    result = ours.fused_experts(x, w1, w2, StandardTopKOutput(weights, ids, None), config, **given)
    case.options["combine"] = False
    weights.fill_(1)
    assert_right(case, result)
