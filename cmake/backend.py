"""scikit-build-core's build back end, with nvcc from PyPI where a GPU would otherwise go unused.

As a script, it prints the packages that this machine needs for that, if any.
"""

import ctypes.util
import importlib.metadata
import os
import re
import shutil
import subprocess

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]] | None

_COMPILER = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*"


def _compiler_packages(settings: Settings) -> list[str]:
    """For a machine with NVIDIA's driver and no working nvcc of CUDA 13 or later."""
    if (settings or {}).get("cmake.define.OCTOMOE_CUDA") == "OFF":
        return []
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    banner = subprocess.run([nvcc, "--version"], capture_output=True).stdout if nvcc else b""
    is_recent = any(int(major) >= 13 for major in re.findall(rb"release (\d+)", banner))
    return [_COMPILER] if ctypes.util.find_library("cuda") and not is_recent else []


def _choose_compiler(settings: Settings) -> None:
    if not _compiler_packages(settings):
        return
    try:
        root = importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "This machine has NVIDIA's driver, but no nvcc of CUDA 13 or later. Build with "
            "isolation, which fetches one, or pass -Ccmake.define.OCTOMOE_CUDA=OFF."
        ) from None
    os.environ["CUDACXX"] = f"{root}/bin/nvcc"
    # nvcc itself looks in lib64.
    os.environ["LIBRARY_PATH"] = f"{root}/lib:{os.environ.get('LIBRARY_PATH', '')}".rstrip(":")


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler_packages(config_settings)


get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose_compiler(config_settings)
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _choose_compiler(config_settings)
    return build.build_editable(wheel_directory, config_settings, metadata_directory)


if __name__ == "__main__":
    print(*_compiler_packages(None))
