"""The fused, quantised Mixture-of-Experts layer, for Hopper GPUs and CPUs."""

from octomoe import _native, compat, integrations
from octomoe.activation import Activation
from octomoe.checkpoint.loading import load
from octomoe.experts import Experts, Plan, moe
from octomoe.layer import Layer
from octomoe.oracle import reference
from octomoe.router import Router
from octomoe.sorting import Sorted, sort
from octomoe.weight import Weight, quantize

__version__ = _native.version()

__all__ = [
    "Activation",
    "Experts",
    "Layer",
    "Plan",
    "Router",
    "Sorted",
    "Weight",
    "compat",
    "integrations",
    "load",
    "moe",
    "quantize",
    "reference",
    "sort",
]
