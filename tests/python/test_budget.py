"""What the plugins share of `OCTOMOE_GPU_BYTES`. tests/engines has it in the engines."""

import gc
import logging
import re

import pytest
import torch

import octomoe as om
from cases import assert_right
from hybrids import EXPERTS, resident, whole_case
from octomoe.hybrid import host, policy
from octomoe.integrations import _budget
from parts import call_of
from test_hybrid_graphs import captured
from test_rebalancer import use_only

LOGGER = logging.getLogger(__name__)
EXPERT_BYTES = 3 * 256 * 128 * 2


class EngineLayer(torch.nn.Module):
    def __init__(self, device, ranks=1):
        super().__init__()
        self.offload = _budget.Offload(self, torch.empty(0, device=device).device, ranks, LOGGER)
        with torch.device(device), _budget.creating_on_host():
            for name, cols in (("w13_weight", 256), ("w2_weight", 128)):
                blank = torch.zeros(EXPERTS, 256, cols, dtype=torch.bfloat16)
                self.register_parameter(name, torch.nn.Parameter(blank, requires_grad=False))

    def load(self, case):
        self.w13_weight.copy_(case.experts.gate_up.data)
        self.w2_weight.copy_(case.experts.down.data)
        self.offload.mark_stale()
        return self

    def experts(self):
        return self.offload.experts(lambda: om.Experts(self.w13_weight, self.w2_weight))


@pytest.fixture
def budget(monkeypatch):
    """Sets it, in experts."""
    monkeypatch.setattr(_budget, "_offloads", type(_budget._offloads)())
    return lambda experts: monkeypatch.setenv(_budget.GPU_BYTES, str(int(experts * EXPERT_BYTES)))


def bf16_case(device, tokens=9):
    return whole_case(device, tokens, format="bf16", hidden=256, intermediate=128)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("", None),
        ("0", 0),
        ("4096", 4096),
        ("20G", 20 << 30),
        ("1.5 GiB", 3 << 29),
        ("2mb", 2 << 20),
    ],
)
def test_sizes(monkeypatch, value, size):
    monkeypatch.setenv(_budget.GPU_BYTES, value)
    assert _budget.gpu_bytes() == size


@pytest.mark.parametrize("value", ["-1", "0.5", "G", "20X", "1e9"])
def test_bad_variables(monkeypatch, value):
    monkeypatch.setenv(_budget.GPU_BYTES, value)
    monkeypatch.setenv(_budget.CPU_THREADS, value)
    with pytest.raises(ValueError, match=re.escape(f"OCTOMOE_GPU_BYTES is '{value}', but must")):
        _budget.gpu_bytes()
    with pytest.raises(ValueError, match=re.escape(f"OCTOMOE_CPU_THREADS is '{value}', but must")):
        _budget.cpu_threads(1)


@pytest.mark.parametrize(("experts", "counts"), [(10.9, [3, 3, 4]), (1, [0, 0, 1]), (0, [0] * 3)])
def test_the_layers_share_the_budget(device, budget, experts, counts):
    budget(experts)
    layers, case = [EngineLayer(device) for _ in range(3)], bf16_case(device)
    _budget.settle(LOGGER)
    addresses = [layer.w2_weight.data_ptr() for layer in layers]
    hybrids = [layer.load(case).experts() for layer in layers]
    assert [len(resident(hybrid)) for hybrid in hybrids] == counts
    assert [hybrid.cpu_experts.down.data.data_ptr() for hybrid in hybrids] == addresses
    assert layers[0].w2_weight.is_pinned() == torch.cuda.is_available()
    for hybrid in hybrids:
        assert_right(case, call_of(hybrid, case))


def test_a_model_that_fits_is_on_the_gpu_and_the_next_gets_the_rest(device, budget):
    budget(EXPERTS + 2)
    first = EngineLayer(device)
    assert not first.offload.is_split()
    assert first.w2_weight.device.type == device
    second = EngineLayer(device)
    assert second.offload.is_split()
    assert resident(second.experts()) == [0, 1]
    del first, second
    gc.collect()
    assert not EngineLayer(device).offload.is_split()


def test_a_graph_sees_swaps_and_then_a_reload(device, budget):
    budget(3)
    layer, case = EngineLayer(device), bf16_case(device, policy.ROUND_TOKENS)
    _budget.settle(LOGGER)
    hybrid = layer.load(case).experts()
    replay = captured(device, lambda: call_of(layer.experts(), case))
    _budget.step()
    use_only(case, [1, 5, 9], replay)
    for _ in range(policy.ROUND_STEPS):
        _budget.step()
    assert resident(hybrid) == [1, 5, 9]
    assert_right(case, replay())
    assert torch.equal(layer.w2_weight, case.experts.down.data.cpu())

    with torch.inference_mode():  # As SGLang's memory saver leaves it.
        hybrid.gpu_experts.expert_map.zero_()
    case.experts = bf16_case(device).experts
    layer.load(case)
    _budget.step()
    assert_right(case, replay())


def test_too_little_host_memory_is_refused_before_any_is_used(budget, monkeypatch):
    budget(1)
    monkeypatch.setattr(host, "available_bytes", lambda: 3 << 30)
    layer = torch.nn.Module()
    offload = _budget.Offload(layer, torch.device("cpu"), 2, LOGGER)
    with _budget.creating_on_host():
        layer.w2_weight = torch.nn.Parameter(torch.zeros(2, 1 << 28), requires_grad=False)
    with pytest.raises(MemoryError, match=r"They need 4\.0 GiB, but only 3\.0 GiB is available"):
        offload.is_split()


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    assert host.available_bytes() > 1000
    for name, text in {
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
        "cpu.max": "50000 100000",
    }.items():
        (tmp_path / name).write_text(text)
    assert (host.available_bytes(), host.cores()) == (500, 1)
