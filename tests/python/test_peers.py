"""The benchmark's peers must compute the same layer, or their times mean nothing."""

import dataclasses
import sys

import pytest
import torch

from octomoe.bench import peers
from octomoe.bench.floor import Floor
from octomoe.bench.measure import LayerBench
from octomoe.bench.peers import source
from octomoe.bench.peers.contender import whole_layer
from octomoe.bench.peers.steps import sort_slots
from octomoe.bench.shapes import Shape

SHAPE = Shape("half", 8, 4, 2, 256, 256)


def check_peer(library, device, shape):
    if library not in peers.installed(device.type):
        pytest.skip(f"{library} is not installed")
    cell = LayerBench(shape, device, precision="auto", against=[library]).measure(40, Floor(device))
    (timing,) = cell.peers
    assert timing.name == library
    assert 0 < timing.error < 0.08


@pytest.mark.parametrize("library", peers.OPTIONAL["cuda"])
@pytest.mark.filterwarnings("error:.* is left out of")
def test_an_installed_peer_is_right(cuda, library):
    check_peer(library, torch.device(cuda), SHAPE)


@pytest.mark.parametrize("library", peers.OPTIONAL["cpu"])
@pytest.mark.filterwarnings("error:.* is left out of")
def test_an_installed_cpu_peer_is_right(library):
    check_peer(library, torch.device("cpu"), dataclasses.replace(SHAPE, local_experts=8))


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


def test_functions_load_from_a_package_that_does_not_import(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/__init__.py").write_text("raise ImportError('wrong PyTorch')")
    (tmp_path / "engine/kernel.py").write_text(
        "import math\n"
        "from engine.platform import sms, Unused\n"
        "register(Unused)\n"
        "def waves(blocks: Unused): return math.ceil(blocks / sms)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert source.load("engine", "kernel.py", ["waves"], {"sms": 132}).waves(133) == 2
    with pytest.raises(ImportError, match=r"kernel\.py has no renamed"):
        source.load("engine", "kernel.py", ["waves", "renamed"], {})


def test_slots_are_sorted_into_whole_blocks():
    order = sort_slots(torch.tensor([[2, 0], [5, 2], [2, 3]]), held=4, block=2)
    assert order.slots.tolist() == [1, 6, 0, 3, 4, 6, 5, 6]
    assert order.block_experts.tolist() == [0, 2, 2, 3]
    assert order.counts.tolist() == [1, 0, 3, 1]
    assert sort_slots(torch.tensor([[9]]), held=4, block=2).slots.tolist() == [1, 1]
