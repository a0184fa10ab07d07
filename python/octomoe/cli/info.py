"""`octomoe info`: what was built, and what this machine will use."""

import json

import torch
import typer

import octomoe as om
from octomoe import _native
from octomoe.bench import machine
from octomoe.cli import options


def _kernels(device: torch.device) -> str:
    """Those of an FP8 layer, from one token to many."""
    weight = om.Weight(
        torch.empty(8, 128, 128, dtype=torch.float8_e4m3fn, device=device),
        torch.ones(8, device=device),
    )
    experts = om.Experts((weight, weight), weight)
    return ", ".join(dict.fromkeys(experts.explain(tokens, 2).kernel for tokens in (1, 4096)))


def info(*, as_json: options.Json = False) -> None:
    """Show what was built, and what this machine will use."""
    cpu = machine.describe(torch.device("cpu"))
    kernels = _kernels(torch.device("cpu"))
    devices = {"cpu": f"{cpu['device']}, {cpu['isa']}, {cpu['threads']} threads: {kernels}"}
    for index in range(torch.cuda.device_count()):
        use = machine.gpu_obstacle(index) or _kernels(torch.device("cuda", index))
        devices[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}: {use}"
    facts = {
        "octomoe": om.__version__,
        "torch": cpu["torch"],
        "built_for": "cpu, cuda" if _native.built_with_cuda() else "cpu",
        **devices,
        "auto_device": str(machine.select_device("auto")),
    }
    lines = "\n".join(f"{key:12} {value}" for key, value in facts.items())
    typer.echo(json.dumps(facts, indent=1) if as_json else lines)
