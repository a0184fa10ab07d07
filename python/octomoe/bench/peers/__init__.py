"""Other libraries' MoE kernels, each from its own package.

A module here has `contenders(copies)`, which takes copies of one layer and gives the ways in which
that library runs it.
"""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Sequence

import octomoe as om
from octomoe.bench.peers.contender import Contender

#: By import name, which is also that of their module here. They run only FP8, on a GPU.
OPTIONAL = ("vllm", "sglang", "deep_gemm")


def installed() -> dict[str, str]:
    """The version of each optional library that is present."""
    distributions = importlib.metadata.packages_distributions()
    return {
        name: importlib.metadata.version(distributions[name][0])
        for name in OPTIONAL
        if name in distributions and importlib.util.find_spec(name)
    }


def contenders(libraries: Iterable[str], copies: Sequence[om.Experts]) -> list[Contender]:
    if copies[0].down.format != "fp8":
        libraries = [library for library in libraries if library not in OPTIONAL]
    modules = [importlib.import_module(f"{__name__}.{library}") for library in libraries]
    return [contender for module in modules for contender in module.contenders(copies)]
