"""The back ends that the shared tests run on, and the command line."""

import sys
from dataclasses import dataclass

import pytest
import torch

from octomoe import _native
from octomoe.cli import main


@dataclass(frozen=True)
class Backend:
    device: str
    precision: str
    isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.device, self.isa, self.precision)))


BACKENDS = [
    Backend("cpu", "a16", "portable"),
    Backend("cpu", "a16", "avx2"),
    Backend("cpu", "a16", "avx512f"),
    Backend("cpu", "a16", "avx512"),
    Backend("cpu", "a16", "amx"),
    Backend("cpu", "a8", "avx2"),
    Backend("cpu", "a8"),
    Backend("cuda", "a16"),
    Backend("cuda", "a8"),
    Backend("cuda", "a16", "sm80"),
    Backend("cuda", "a8", "sm80"),
]


def pytest_addoption(parser):
    fuzz = parser.getgroup("fuzz", "test_fuzz.py")
    fuzz.addoption("--fuzz-seconds", type=float, help="fuzz each selected back end for this long")
    fuzz.addoption("--fuzz-seed", type=int, default=0, help="each seed gives other cases")
    fuzz.addoption("--fuzz-case", type=int, help="run only the case of this number")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cuda():
    if not _native.built_with_cuda():
        pytest.skip("built without CUDA")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("no Hopper GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request, monkeypatch):
    backend = request.param
    if backend.device == "cuda":
        request.getfixturevalue("cuda")
        monkeypatch.setenv("OCTOMOE_GPU_ISA", backend.isa or "sm90")
    elif backend.isa:
        monkeypatch.setenv("OCTOMOE_CPU_ISA", backend.isa)
        if _native.cpu_isa() != backend.isa:
            pytest.skip(f"this CPU has no {backend.isa}")
    return backend


@pytest.fixture
def fp32_arithmetic(monkeypatch):
    """A CPU with BF16 instructions would round the activations of quantised experts to that."""
    monkeypatch.setenv("OCTOMOE_CPU_ISA", "avx512f")


@pytest.fixture
def octomoe(monkeypatch, tmp_path, capsys):
    """Runs the command in an empty folder, and returns its exit status and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["octomoe", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr()

    return run
