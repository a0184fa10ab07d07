"""Other libraries' MoE layers, each from its own package.

A module here has `contenders(copies, shape)`, which takes copies of one layer and gives the ways in
which that library runs it.
"""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Sequence

import octomoe as om
from octomoe.bench.peers.contender import Contender, left_out_on_error
from octomoe.bench.shapes import Shape

#: For each kind of device, by import name, which is also that of their module here.
OPTIONAL = {"cuda": ("vllm",), "cpu": ("vllm", "sglang")}


def installed(device_type: str) -> dict[str, str]:
    """The version of each optional library that is present."""
    distributions = importlib.metadata.packages_distributions()
    return {
        name: importlib.metadata.version(distributions[name][0])
        for name in OPTIONAL[device_type]
        if name in distributions and importlib.util.find_spec(name)
    }


def contenders(
    libraries: Iterable[str],
    copies: Sequence[om.Experts],
    shape: Shape,
    backends: Sequence[str] = (),
) -> list[Contender]:
    """`backends` are vLLM's on a GPU, by default all."""
    found = []
    for library in libraries:
        with left_out_on_error(library, shape.name):
            module = importlib.import_module(f"{__name__}.{library}")
            found += module.contenders(copies, shape, *[backends] * (library == "vllm"))
    return found
