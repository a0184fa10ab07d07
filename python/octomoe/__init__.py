"""The fused, quantised Mixture-of-Experts layer, for Hopper GPUs and CPUs."""

from octomoe import _native
from octomoe.activation import Activation
from octomoe.experts import Experts, Plan, moe
from octomoe.oracle import reference
from octomoe.router import Router
from octomoe.sorting import Sorted, sort
from octomoe.weight import Weight, quantize

__version__ = _native.version()

__all__ = [
    "Activation",
    "Experts",
    "Plan",
    "Router",
    "Sorted",
    "Weight",
    "moe",
    "quantize",
    "reference",
    "sort",
]
