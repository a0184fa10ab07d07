"""vLLM's own MoE layer, built and loaded without a model round it, and the fixtures it needs."""

import vllm_setup  # isort: skip (it must come before vLLM)

import logging

import pytest
import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

import octomoe as om
from cases import row_errors
from octomoe.integrations.vllm import choice
from stored import ALL_KINDS, tensors_of

DEVICE = vllm_setup.DEVICE
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")

#: Where vLLM finds, from the whole configuration, another name than its `quant_method`.
_METHODS = {
    "modelopt mxfp8": "modelopt_mxfp8",
    "gptq with zero points": "moe_wna16",
    "modelopt nvfp4": "modelopt_fp4",
    "modelopt w4a16_nvfp4": "modelopt_fp4",
}
_W4A8_ORACLE = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe."
    "compressed_tensors_moe_w4a8_fp8.select_w4a8_moe_backend"
)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()):
        store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
        backend = "gloo" if DEVICE == "cpu" else "nccl"
        distributed.init_distributed_environment(1, 0, store, 0, backend)
        distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def config(one_rank, monkeypatch):
    if DEVICE == "cpu":  # For W4AFP8, vLLM insists on having a kernel of its own.
        monkeypatch.setattr(_W4A8_ORACLE, lambda *_, **__: (None, None))
    torch.manual_seed(0)
    choice.summary.said.clear()
    workspace.init_workspace_manager(torch.device(DEVICE))
    with set_current_vllm_config(config := VllmConfig()):
        yield config
    workspace.reset_workspace_manager()


@pytest.fixture
def log(caplog):
    """Once it is configured, vLLM's logger does not pass its records on."""
    caplog.set_level(logging.INFO, "vllm")
    logging.getLogger("vllm").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("vllm").removeHandler(caplog.handler)


def quantization_of(kind):
    described = ALL_KINDS[kind].config
    if described is None:
        return None
    name = _METHODS.get(kind, described["quant_method"])
    return get_quantization_config(name).from_config(dict(described))


def new_layer(kind, experts, top_k=2, **options):
    options = {"params_dtype": torch.bfloat16, "prefix": "layers.0.experts"} | options
    options.setdefault("quant_config", quantization_of(kind))
    options["has_bias"] = experts.down.bias is not None
    with torch.device(DEVICE):
        return FusedMoEFactory(len(experts.down.data), top_k, *experts.down.shape[1:], **options)


def named_tensors(kind, experts):
    return [(f"{e}.{matrix}.{name}", t) for e, matrix, name, t in tensors_of(kind, experts)]


def load(routed, kind, experts):
    list(routed.load_weights(named_tensors(kind, experts)))
    routed.quant_method.process_weights_after_loading(routed)
    return routed


def loaded_layer(kind, experts, top_k=2, **options):
    layer = new_layer(kind, experts, top_k, **options)
    load(layer.routed_experts, kind, experts)
    return layer


def inputs_for(experts, tokens=7):
    """With so few tokens activations stay 16-bit, and so the promise is 1% in every row."""
    count, hidden, _ = experts.down.shape
    return torch.randn(tokens, hidden).bfloat16(), torch.randn(tokens, count)


def forward(layer, config, x, logits, **context):
    with set_forward_context(None, config, **context):
        return layer(x.to(DEVICE), logits.to(DEVICE))


def captured(layer, config, x, logits):
    """A function that replays the layer from a CUDA graph."""
    x, logits, graph = x.to(DEVICE), logits.to(DEVICE), torch.cuda.CUDAGraph()
    forward(layer, config, x, logits)
    with torch.cuda.graph(graph):
        result = forward(layer, config, x, logits)

    def replay():
        result.fill_(torch.nan)
        graph.replay()
        return result

    replay.inputs = x, logits  # The graph has only their addresses.
    return replay


def assert_result(result, experts, x, logits, router=None, **options):
    expected = om.reference(experts, x, *(router or om.Router(2))(logits), **options)
    assert row_errors(result, expected).max() < 0.01


def assert_layer(layer, config, experts, router=None, **options):
    x, logits = inputs_for(experts)
    assert_result(forward(layer, config, x, logits), experts, x, logits, router, **options)
    if DEVICE == "cuda":
        assert_result(captured(layer, config, x, logits)(), experts, x, logits, router, **options)
