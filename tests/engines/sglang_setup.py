"""SGLang on one rank with the plugin on, and its layers loaded as its models load them."""

import contextlib
import logging
import os

import pytest
import torch
from sglang.srt import distributed
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import (
    QUANTIZATION_METHODS,
    marlin_utils,
    modelopt_quant,
    moe_wna16,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_flags, get_parallel, publish
from sglang.srt.server_args import ServerArgs

import octomoe as om
from cases import replayed, row_errors
from octomoe.integrations.sglang.layer import summary
from stored import ALL_KINDS, PROJECTIONS, tensors_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", autouse=True)
def engine(tmp_path_factory):
    os.environ |= {"OCTOMOE_SGLANG": "1", "SGLANG_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    load_plugins()
    publish(ServerArgs(model_path="dummy", device=DEVICE), role="test", ranks=SpawnRanks(0))
    store = f"file://{tmp_path_factory.mktemp('ranks')}/store"
    distributed.init_distributed_environment(1, 0, store, 0, "gloo" if DEVICE == "cpu" else "nccl")
    distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog, monkeypatch):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "sglang")
    summary.said.clear()
    if DEVICE == "cpu":  # SGLang has these formats only where its own GPU kernels could run.
        monkeypatch.setitem(QUANTIZATION_METHODS, "mxfp4", Mxfp4Config)
        monkeypatch.setattr(marlin_utils, "_is_cuda", True)
        monkeypatch.setattr(modelopt_quant, "is_cuda", lambda: True)
        monkeypatch.setattr(modelopt_quant, "_worker_device_capability", lambda: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        for module in (marlin_utils, moe_wna16):
            monkeypatch.setattr(module, "get_device_capability", lambda: (9, 0))


def runner_backend(name, *, explicit=False):
    """As if SGLang had chosen it for the model, or the user had."""
    backend = MoeRunnerBackend(name)
    return get_flags().moe.override(runner_backend=backend, runner_backend_explicit=explicit)


@contextlib.contextmanager
def as_rank(rank, *, tp=1, ep=1):
    """Layers that are built meanwhile hold that rank's shard."""
    sizes = {"tp_size": tp * ep, "attn_tp_size": tp * ep, "moe_tp_size": tp, "moe_ep_size": ep}
    ranks = {"tp_rank": rank, "attn_tp_rank": rank, "moe_tp_rank": rank % tp}
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_tp_group", "moe_ep_group"))
    with get_parallel().override(**sizes, **ranks, **groups, moe_ep_rank=rank // tp):
        yield


def quantization(described, method=None):
    """The config that SGLang makes of a checkpoint's, or with `--quantization method`."""
    if described is None:
        return None
    if "online" in described:
        return Fp8Config(use_mxfp8=described["online"] == "mxfp8")
    renamed = {"awq": "awq_marlin", "gptq": "gptq_marlin", "modelopt": "modelopt_fp8"}
    if "NVFP4" in described.get("quant_algo", ""):
        method = "modelopt_fp4"
    method = method or renamed.get(described["quant_method"], described["quant_method"])
    config = QUANTIZATION_METHODS[method].from_config(dict(described))
    config.is_fp4_experts = described.get("expert_dtype") == "fp4"
    return config


def new_layer(kind, experts, *, method=None, type=FusedMoE, **options):
    described = ALL_KINDS[kind].config if isinstance(kind, str) else kind
    count, hidden, intermediate = experts.down.shape
    defaults = {"top_k": 2, "params_dtype": torch.bfloat16, "prefix": "layers.0.experts"}
    with torch.device(DEVICE):
        return type(
            num_experts=count,
            hidden_size=hidden,
            intermediate_size=intermediate,
            layer_id=0,
            quant_config=quantization(described, method),
            **defaults | options,
        )


def load(layer, kind, experts):
    """What `update_weights_from_tensor` does, and a first load begins with."""
    for expert, projection, name, tensor in tensors_of(kind, experts):
        shard = PROJECTIONS[projection]
        name = f"{'w2' if shard == 'w2' else 'w13'}_{name}"
        name = name if hasattr(layer, name) else name.removesuffix("_packed")
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)


def loaded(kind, experts, **options):
    layer = new_layer(kind, experts, **options)
    load(layer, kind, experts)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


class Batch:
    """Random tokens and their experts, on the device. One slot is dropped, as padding is."""

    def __init__(self, experts, tokens=7):
        count, hidden, _ = experts.down.shape
        self.x = torch.randn(tokens, hidden, device=DEVICE).bfloat16()
        self.logits = torch.randn(tokens, count, device=DEVICE)
        self.ids, self.weights = om.Router(2)(self.logits)
        self.ids[3, 0] = -1
        self.chosen = StandardTopKOutput(self.weights, self.ids, self.logits)

    def run(self, layer):
        return layer(self.x, self.chosen)

    def errors(self, result, experts, **options):
        inputs = (tensor.cpu() for tensor in (self.x, self.ids, self.weights))
        return row_errors(result, om.reference(experts, *inputs, **options))


def assert_layer(layer, experts, **options):
    """At this size activations stay 16-bit, and so the promise is 1% in every row."""
    batch = Batch(experts)
    assert batch.errors(batch.run(layer), experts, **options).max() < 0.01


def captured(call):
    """Gives the call's result each time: on a GPU, by replaying one CUDA graph."""
    if DEVICE == "cpu":
        return call
    return replayed(call)
