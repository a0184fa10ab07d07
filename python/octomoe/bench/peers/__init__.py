"""Other libraries' MoE kernels, each from its own package.

A module here has `contenders(copies)`, which takes copies of one layer and gives the ways in which
that library runs it.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import warnings
from collections.abc import Iterable, Iterator, Sequence

import octomoe as om
from octomoe.bench.peers.contender import Contender

#: For each kind of device, by import name, which is also that of their module here. FP8 alone.
OPTIONAL = {"cuda": ("vllm", "sglang", "deep_gemm"), "cpu": ("vllm", "sglang")}


def installed(device_type: str) -> dict[str, str]:
    """The version of each optional library that is present."""
    distributions = importlib.metadata.packages_distributions()
    return {
        name: importlib.metadata.version(distributions[name][0])
        for name in OPTIONAL[device_type]
        if name in distributions and importlib.util.find_spec(name)
    }


@contextlib.contextmanager
def left_out_on_error(name: str, where: str) -> Iterator[None]:
    """Another library's refusal must not end the whole run."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{name} is left out of {where}: {error!r}", stacklevel=3)


def contenders(
    libraries: Iterable[str], copies: Sequence[om.Experts], where: str
) -> list[Contender]:
    found = []
    for library in libraries:
        if library == "pytorch" or copies[0].down.format == "fp8":
            with left_out_on_error(library, where):
                found += importlib.import_module(f"{__name__}.{library}").contenders(copies)
    return found
