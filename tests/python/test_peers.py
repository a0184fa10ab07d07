"""The benchmark's peers must compute the same layer, or their times mean nothing."""

import dataclasses
import sys
import types

import pytest
import torch

import octomoe as om
from octomoe.bench import machine, peers
from octomoe.bench.data import random_experts
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench, random_copies
from octomoe.bench.peers.contender import whole_layer
from octomoe.bench.shapes import Shape

SHAPE = Shape("half", 8, 4, 2, 256, 256)


def timings(library, device, shape, precision="auto", backends=(), **options):
    if library not in peers.installed(device.type):
        pytest.skip(f"{library} is not installed")
    bench = LayerBench(shape, device, precision=precision, against=[library], backends=backends)
    found = bench.measure(40, Floor(device), **options).peers
    assert all(0 < timing.error < 0.08 for timing in found)
    return {timing.name for timing in found}


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.filterwarnings("error:.* is left out of")
def test_vllms_back_ends_are_right(cuda, from_logits, monkeypatch):
    monkeypatch.setattr("octomoe.bench.peers.vllm.BACKENDS", ("triton", "octomoe"))
    names = timings("vllm", torch.device(cuda), SHAPE, from_logits=from_logits)
    assert names == {"vllm triton", "vllm octomoe"}


@pytest.mark.parametrize("format", ["mxfp4", "int4", "nvfp4"])
@pytest.mark.slow
@pytest.mark.filterwarnings("error:.* is left out of")
def test_vllms_four_bit_peers_have_activations_as_wide_as_ours(cuda, format):
    shape = Shape("whole", 8, 8, 2, 512, 256, format=format)
    device, backends = torch.device(cuda), ("auto", "humming")
    auto, humming = sorted(timings("vllm", device, shape, "a16", backends))
    assert (auto.partition(" (")[0], humming) == ("vllm auto", "vllm humming")
    if format != "nvfp4":
        assert timings("vllm", device, shape, "a8", backends) == {"vllm humming a8"}


def test_batch_sizes_share_a_reference(monkeypatch):
    counts, reference = [], om.reference

    def counted(experts, x, *routing):
        counts.append(len(x))
        return reference(experts, x, *routing)

    monkeypatch.setattr(om, "reference", counted)
    floor = types.SimpleNamespace(read_us=len, arithmetic_us=lambda *_: 1.0)
    bench = LayerBench(SHAPE, torch.device("cpu"), precision="auto")
    for tokens in (1, 4, 9, 40):
        assert 0 < bench.measure(tokens, floor).ours.error < 0.01
    assert counts == [1, 4]


@pytest.mark.parametrize(("precision", "rate"), [("a16", 1.0), ("a8", 2.0)])
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_a_gpus_floor_has_the_rate_of_the_activations(monkeypatch, format, precision, rate):
    monkeypatch.setattr(Floor, "_gpu_rate", lambda _, eight_bit: 2.0 if eight_bit else 1.0)
    shape = dataclasses.replace(SHAPE, format=format)
    assert Floor(torch.device("meta")).arithmetic_us(shape, precision, 8) == 8 / rate


@pytest.mark.parametrize("library", peers.OPTIONAL["cpu"])
@pytest.mark.filterwarnings("error:.* is left out of")
def test_an_installed_cpu_peer_is_right(library):
    whole = dataclasses.replace(SHAPE, local_experts=8)
    assert timings(library, torch.device("cpu"), whole) == {library}


def test_a_peer_that_does_not_import_is_left_out_with_its_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "sgl_kernel", None)
    with pytest.warns(UserWarning, match="sglang is left out of half: .*sgl_kernel"):
        LayerBench(SHAPE, torch.device("cpu"), precision="auto", against=["sglang"])


def test_a_peer_that_fails_is_left_out_with_its_reason(monkeypatch):
    def refuse(*_):
        raise RuntimeError("no such tile")

    monkeypatch.setattr(peers, "contenders", lambda *_: [whole_layer("fussy", [refuse])])
    device = torch.device("cpu")
    with pytest.warns(UserWarning, match="fussy is left out of half, 2 tokens: .*no such tile"):
        cell = LayerBench(SHAPE, device, precision="auto").measure(2, Floor(device))
    assert cell.peers == []


def test_a_large_layer_has_fewer_copies_and_a_larger_one_is_refused(monkeypatch):
    size, device = SHAPE.local_experts * SHAPE.expert_bytes, torch.device("cpu")
    monkeypatch.setattr(machine, "free_bytes", lambda _: 3 * size)
    assert len(random_copies(SHAPE, device, "auto")) == 2
    assert LayerBench(SHAPE, device, precision="auto").measure(2, Floor(device)).ours.error < 0.01
    monkeypatch.setattr(machine, "free_bytes", lambda _: size)
    with pytest.warns(UserWarning, match="pytorch is left out of half: MemoryError"):
        assert not peers.contenders(["pytorch"], [random_experts(SHAPE, device)], SHAPE)
    with pytest.raises(ValueError, match=r"half has .* GB of weights, but must fit in 75%"):
        random_copies(SHAPE, device, "auto")
