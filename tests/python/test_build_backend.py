"""When a build from source asks for nvcc from PyPI."""

import ctypes.util
import runpy
from pathlib import Path

import pytest

BACKEND = Path(__file__).parents[2] / "cmake/backend.py"


@pytest.mark.parametrize(
    ("has_driver", "nvcc", "cuda", "is_fetched"),
    [
        (True, None, "AUTO", True),
        (True, "echo Cuda compilation tools, release 12.8, V12.8.93", "AUTO", True),
        (True, "exec /removed/cuda/bin/nvcc", "ON", True),
        (True, "echo Cuda compilation tools, release 13.0, V13.0.88", "AUTO", False),
        (True, None, "OFF", False),
        (False, None, "AUTO", False),
    ],
)
def test_nvcc_is_fetched_only_where_a_gpu_would_go_unused(
    monkeypatch, tmp_path, has_driver, nvcc, cuda, is_fetched
):
    build = pytest.importorskip("scikit_build_core.build", reason="it is only needed to build")
    monkeypatch.setattr(build, "get_requires_for_build_wheel", lambda _: [])
    monkeypatch.setattr(ctypes.util, "find_library", lambda _: has_driver and "libcuda.so.1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    if nvcc is not None:
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\n{nvcc}\n")
        (tmp_path / "nvcc").chmod(0o755)
    requires = runpy.run_path(str(BACKEND))["get_requires_for_build_wheel"]
    packages = requires({"cmake.define.OCTOMOE_CUDA": cuda})
    assert any("nvcc" in package for package in packages) == is_fetched
