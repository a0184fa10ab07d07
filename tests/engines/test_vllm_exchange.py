"""Two ranks of expert parallelism in turn: DeepEP's layouts, and load balancing."""

import vllm_setup  # noqa: F401  # isort: skip (it must come before vLLM)

import dataclasses
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

import deep_ep_rank
import octomoe as om
from cases import overall_error, row_errors
from stored import random_experts
from vllm_layers import DEVICE, forward, inputs_for, load, loaded_layer, needs_gpu, new_layer

pytest_plugins = ["vllm_layers"]
pytestmark = pytest.mark.usefixtures("config")


def be_rank(monkeypatch, rank, **fields):
    parallel = dataclasses.replace(
        FusedMoEParallelConfig.make_no_parallel(), use_ep=True, ep_size=2, ep_rank=rank, **fields
    )
    monkeypatch.setattr(FusedMoEParallelConfig, "make", lambda *_, **__: parallel)


def connect(monkeypatch, rank, buffer):
    """Gives vLLM's own prepare and finalize steps that buffer."""
    monkeypatch.setitem(sys.modules, "deep_ep", deep_ep_rank)
    for module, names in {
        "deepep_ht": ["DeepEPHTPrepareAndFinalize"],
        "deepep_ll": ["DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"],
    }.items():
        steps = importlib.import_module(f"..prepare_finalize.{module}", all2all_utils.__name__)
        for name in names:
            monkeypatch.setattr(all2all_utils, name, getattr(steps, name), raising=False)
    manager = SimpleNamespace(world_size=2, dp_world_size=2, rank=rank, get_handle=lambda _: buffer)
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda *_, **__: manager)


@pytest.mark.parametrize("mode", ["deepep_high_throughput", "deepep_low_latency"])
@pytest.mark.parametrize("kind", [pytest.param("fp8 block", marks=needs_gpu), "mxfp4", "bf16"])
@pytest.mark.parametrize("chosen", [8, 4], ids=["both ranks", "one rank idle"])
def test_deepep(monkeypatch, config, mode, kind, chosen):
    """Tokens that travel as FP8 have a second rounding before the down projection."""
    config.scheduler_config.max_num_batched_tokens = 32
    experts = random_experts(kind, 8, 2048, 128)
    x, logits = inputs_for(experts, 19)
    ids, weights = om.Router(2)(logits[:, :chosen].contiguous())
    total = 0
    for rank in range(2):
        be_rank(monkeypatch, rank, dp_size=2, dp_rank=rank, all2all_backend=mode)
        connect(monkeypatch, rank, buffer := deep_ep_rank.Buffer(4 * rank, 4))
        routed = loaded_layer(kind, experts, prefix=f"{rank}.experts").routed_experts
        assert type(routed.quant_method).__name__ == "OctomoeMethod"
        total += routed.forward_modular(*(t.to(DEVICE) for t in (x, weights, ids.long()))).double()
    expected = om.reference(experts, x, ids, weights)
    assert (buffer.sent == torch.float8_e4m3fn) == (kind == "fp8 block")
    if kind == "fp8 block":
        assert overall_error(total, expected) < 0.05
    else:
        assert row_errors(total, expected).max() < 0.01


@pytest.mark.parametrize("kind", ["fp8 block", "compressed int4 with zero points"])
def test_load_balancing_counts_tokens_and_moves_experts(monkeypatch, config, kind):
    experts, layers = random_experts(kind), []
    x, logits = inputs_for(experts)
    ids, weights = om.Router(2)(logits)
    expected = om.reference(experts, x, ids, weights)
    places = torch.tensor([[0, 4], [1, 5], [2, -1], [3, -1]], device=DEVICE)
    copies = torch.tensor([2, 2, 1, 1], device=DEVICE)
    for rank in range(2):
        be_rank(monkeypatch, rank, enable_eplb=True)
        layer = new_layer(
            kind, experts, enable_eplb=True, num_redundant_experts=2, prefix=f"{rank}.experts"
        )
        load(layer.routed_experts, kind, experts)
        counts = torch.zeros(1, 6, dtype=torch.int32, device=DEVICE)
        layer.set_eplb_state(0, counts, places[None], copies[None])
        layer.router.eplb_state.should_record_tensor = torch.tensor(True, device=DEVICE)
        layer.router.eplb_state.num_unpadded_tokens_tensors = [torch.tensor(7, device=DEVICE).int()]
        layers.append(layer)

    def error():
        total = sum(forward(layer, config, x, logits).double() for layer in layers)
        return row_errors(total, expected).max()

    assert error() < 0.01
    if DEVICE == "cuda":  # On the CPU vLLM neither maps nor counts.
        counts[0, :2] += counts[0, 4:]
        assert counts[0, :4].tolist() == ids.flatten().bincount(minlength=4).tolist()

        for first, second in zip(*(layer.get_expert_weights() for layer in layers), strict=True):
            first[2], second[0] = second[0].clone(), first[2].clone()
        assert error() > 0.1
        places[2:, 0] = torch.tensor([3, 2])
        assert error() < 0.01
