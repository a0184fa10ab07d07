"""The fused, quantised Mixture-of-Experts layer, for Hopper GPUs and CPUs."""

from octomoe import _native, compat, distributed, integrations
from octomoe.activation import Activation
from octomoe.checkpoint.loading import load
from octomoe.experts import Experts, Plan, moe
from octomoe.hybrid.experts import Hybrid
from octomoe.hybrid.rebalancer import Rebalancer
from octomoe.layer import Layer
from octomoe.oracle import reference
from octomoe.router import Router
from octomoe.sorting import Sorted, sort
from octomoe.stages import Latent, Norm, Norms
from octomoe.weight import Weight, quantize

__version__ = _native.version()

__all__ = [
    "Activation",
    "Experts",
    "Hybrid",
    "Latent",
    "Layer",
    "Norm",
    "Norms",
    "Plan",
    "Rebalancer",
    "Router",
    "Sorted",
    "Weight",
    "compat",
    "distributed",
    "integrations",
    "load",
    "moe",
    "quantize",
    "reference",
    "sort",
]
