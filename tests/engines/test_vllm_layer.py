"""vLLM's own MoE layer, loading checkpoints' tensors and calling octomoe through the plugin."""

import vllm_setup  # isort: skip (it must come before vLLM)

import contextlib
import dataclasses
import logging
import re

import pytest
import torch
from vllm import distributed, envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory, RoutedScaleMode
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

import octomoe as om
from cases import Case, overall_error, row_errors
from stored import KINDS, assert_as_stored, random_experts, tensors_of

DEVICE = vllm_setup.DEVICE


@pytest.fixture(scope="module", autouse=True)
def _engine(tmp_path_factory):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
        distributed.init_distributed_environment(
            1, 0, store, 0, "gloo" if DEVICE == "cpu" else "nccl"
        )
        distributed.initialize_model_parallel()
    yield
    distributed.cleanup_dist_env_and_memory()


@pytest.fixture(autouse=True)
def config():
    torch.manual_seed(0)
    with set_current_vllm_config(config := VllmConfig()):
        yield config


@pytest.fixture
def log(caplog):
    """Once it is configured, vLLM's logger does not pass its records on."""
    caplog.set_level(logging.INFO, "vllm")
    logging.getLogger("vllm").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("vllm").removeHandler(caplog.handler)


@pytest.fixture
def manager():
    """As vLLM's GPU worker has."""
    workspace.init_workspace_manager(torch.device(DEVICE))
    yield workspace.current_workspace_manager()
    workspace.reset_workspace_manager()


def new_layer(kind, experts, top_k=2, **options):
    described = KINDS[kind].config if isinstance(kind, str) else kind
    quantization = described and get_quantization_config(described["quant_method"]).from_config(
        dict(described)
    )
    options = {"params_dtype": torch.bfloat16, "prefix": "layers.0.experts"} | options
    options["has_bias"] = experts.down.bias is not None
    with torch.device(DEVICE):
        return FusedMoEFactory(
            len(experts.down.data),
            top_k,
            *experts.down.shape[1:],
            quant_config=quantization,
            **options,
        )


def load(routed, kind, experts):
    named = [
        (f"{e}.{projection}.{name}", t) for e, projection, name, t in tensors_of(kind, experts)
    ]
    assert set(routed.load_weights(named)) == set(dict(routed.named_parameters())) - {
        "e_score_correction_bias"
    }
    routed.quant_method.process_weights_after_loading(routed)
    return routed


def forward(layer, config, x, logits):
    with set_forward_context(None, config):
        return layer(x.to(DEVICE), logits.to(DEVICE))


def assert_layer(layer, config, experts, router=None, **options):
    """At this size activations stay 16-bit, and so the promise is 1% in every row."""
    x, logits = (
        torch.randn(7, experts.down.shape[1]).bfloat16(),
        torch.randn(7, len(experts.down.data)),
    )
    expected = om.reference(experts, x, *(router or om.Router(2))(logits), **options)
    assert row_errors(forward(layer, config, x, logits), expected).max() < 0.01


@pytest.mark.parametrize("kind", KINDS)
def test_weights_stay_as_they_were_stored(config, log, kind):
    experts = random_experts(kind)
    layer = new_layer(kind, experts)
    assert_as_stored(load(layer.routed_experts, kind, experts), experts)
    assert "octomoe takes layers.0.experts" in log.text
    assert_layer(layer, config, experts)


@pytest.mark.parametrize("mode", RoutedScaleMode)
def test_17_the_routed_scale_applies_once(config, mode):
    experts, bias = random_experts("fp8 block"), torch.randn(4) / 8
    routing = {
        "use_grouped_topk": True,
        "num_expert_group": 2,
        "topk_group": 1,
        "scoring_func": "sigmoid",
    }
    options = {"routed_scaling_factor": 2.5, "routed_scale_mode": mode}
    layer = new_layer(
        "fp8 block", experts, e_score_correction_bias=bias.to(DEVICE), **routing, **options
    )
    load(layer.routed_experts, "fp8 block", experts)
    router = om.Router(2, score="sigmoid", bias=bias, groups=2, scale=2.5)
    assert_layer(layer, config, experts, router)


def test_a_limit_and_weights_on_the_input(config):
    experts = random_experts("bf16", activation=om.Activation("silu", limit=0.5))
    layer = new_layer(
        "bf16", experts, 1, swiglu_limit=0.5, renormalize=False, apply_router_weight_on_input=True
    )
    load(layer.routed_experts, "bf16", experts)
    assert_layer(layer, config, experts, om.Router(1, renormalize=False), weight_on="input")


def test_new_weights_take_effect(config):
    layer = new_layer("fp8 block", random_experts("fp8 block"))
    for _ in range(2):
        load(layer.routed_experts, "fp8 block", experts := random_experts("fp8 block"))
        assert_layer(layer, config, experts)


def test_the_workspace_is_the_engines(config, manager):
    experts = random_experts("fp8 block")
    layer = new_layer("fp8 block", experts)
    routed = load(layer.routed_experts, "fp8 block", experts)
    most = layer.moe_config.max_num_tokens
    size = routed.quant_method.stack(routed).experts().workspace_bytes(most, 2)
    assert_layer(layer, config, experts)
    manager.lock()  # From here on, asking for more is an error.
    (scratch,) = manager.get_simultaneous(((size,), torch.uint8))
    scratch.fill_(0xFF)
    forward(layer, config, torch.randn(most, 256).bfloat16(), torch.randn(most, 4))
    assert (scratch != 0xFF).any()


def shard(whole, rank, ranks):
    """What the factory makes on that rank."""
    parallel = dataclasses.replace(
        whole.moe_config.moe_parallel_config, tp_rank=rank, tp_size=ranks
    )
    moe = dataclasses.replace(
        whole.moe_config,
        moe_parallel_config=parallel,
        intermediate_size_per_partition_unpadded=None,
    )
    with torch.device(DEVICE):
        return RoutedExperts(
            whole.layer_name, torch.bfloat16, moe, whole.quant_config, whole.expert_map_manager
        )


@pytest.mark.parametrize(
    ("kind", "hidden", "intermediate"),
    [
        ("fp8 block", 4096, 1536),  # Qwen3-235B's: shards of 192, and odd ranks start in mid-block.
        ("fp8 with biases", 256, 512),
        ("fp8 block", 256, 1408),
        ("compressed fp8 block", 256, 1536),
        ("compressed fp8 channel", 256, 1536),
        ("fp8 tensor", 256, 1536),
    ],
)
def test_eight_shards_sum_to_the_whole_layer(kind, hidden, intermediate):
    experts = random_experts(kind, 4, hidden, intermediate)
    whole = new_layer(kind, experts).routed_experts
    case = Case(experts, torch.randn(7, hidden).bfloat16(), *om.Router(2)(torch.randn(7, 4)))
    inputs = [tensor.to(DEVICE) for tensor in (case.x, case.weights, case.ids)]
    shards = [load(shard(whole, rank, 8), kind, experts) for rank in range(8)]
    assert {part.w2_weight.shape[2] for part in shards} == {intermediate // 8}
    total = sum(part.forward_modular(*inputs).double() for part in shards)
    assert row_errors(total, case.model()).max() < 0.01
    assert overall_error(total, load(whole, kind, experts).forward_modular(*inputs).double()) < 0.01


def test_scales_for_another_size_are_refused():
    layer = new_layer("fp8 block", random_experts("fp8 block"))
    with pytest.raises(ValueError, match=r"w2_weight_scale_inv has shape \[2, 3\].*needs 2 blocks"):
        list(layer.load_weights([("0.down_proj.weight_scale_inv", torch.ones(2, 3))]))


class OwnExperts(RoutedExperts):
    pass


def test_a_layer_that_is_left_says_why_and_keeps_its_own_method(log):
    layer = new_layer("bf16", random_experts("bf16"), routed_experts_cls=OwnExperts)
    assert "leaves layers.0.experts to the engine: OwnExperts is the model's own class." in log.text
    assert type(layer.routed_experts.quant_method).__name__ == "UnquantizedFusedMoEMethod"


@vllm_setup.needs_its_kernels
def test_our_error_is_within_5_percent_of_its_own_kernels(config, manager):
    experts = random_experts("bf16")
    x, logits = torch.randn(100, 256).bfloat16(), torch.randn(100, 4)
    expected = om.reference(experts, x, *om.Router(2)(logits))
    errors = []
    for kind in (RoutedExperts, OwnExperts):
        layer = new_layer(
            "bf16", experts, routed_experts_cls=kind, prefix=f"{kind.__name__}.experts"
        )
        load(layer.routed_experts, "bf16", experts)
        errors.append(overall_error(forward(layer, config, x, logits), expected))
    assert errors[0] <= 1.05 * errors[1] < 0.01


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("bf16", {"activation": "situ", "activation_situ_beta": 4.0}, "activation is .*situ"),
        ({"quant_method": "mxfp4"}, {}, "the plugin does not load the weights of Mxfp4MoEMethod"),
    ],
)
def test_other_reasons_to_leave_a_layer(log, kind, options, reason):
    with contextlib.suppress(NotImplementedError, ValueError):  # vLLM may lack it on this CPU too.
        new_layer(kind, random_experts("bf16"), **options)
    assert re.search(f"leaves layers.0.experts to the engine: {reason}", log.text)


def test_the_switch_keys_the_cache_of_compiled_models():
    assert envs.compile_factors()["OCTOMOE_VLLM"] == "1"
