"""SGLang's CPU kernel."""

import importlib
from collections.abc import Sequence

import torch

import octomoe as om
from octomoe.bench.peers import packed_cpu
from octomoe.bench.peers.contender import Contender
from octomoe.bench.shapes import Shape


def contenders(copies: Sequence[om.Experts], shape: Shape) -> list[Contender]:
    importlib.import_module("sgl_kernel")
    return [packed_cpu.contender("sglang", torch.ops.sgl_kernel, copies)]
