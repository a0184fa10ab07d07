"""Times a random FP8 layer with half of its experts on the GPU and half in host memory.

    python examples/hybrid.py [--shape qwen3-30b] [--tokens 512 2048]

One token is compared with each side alone, and long prompts streamed with computed on the host.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import octomoe as om
from octomoe.bench import data, machine, measure
from octomoe.bench.shapes import SHAPES, Shape
from octomoe.hybrid.placement import split

#: Calls rotate through copies of the layer with this much on the host, so that none is cached.
COLD_BYTES = 1 << 30
ROUNDS, CALLS = 24, 32

Call = Callable[[int], object]


def microseconds(calls: dict[str, Call], rounds: int, count: int, device: torch.device) -> dict:
    """The median for each, which take turns. The GPU is waited for after every call."""
    wait = torch.cuda.current_stream().synchronize if device.type == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            for index in range(count):
                start = time.perf_counter()
                call(index)
                if name != "host":
                    wait()
                times[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(own[count:]) for name, own in times.items()}


def error(layer: om.Hybrid, inputs: Sequence[torch.Tensor]) -> float:
    first = [tensor[:1] for tensor in inputs]
    expected = sum(om.reference(side, *first) for side in layer.sides)
    return measure.relative_error(layer(*inputs)[:1], expected)


def one_token_batches(shape: Shape, on_host: int, device: torch.device) -> list:
    """With that many of each token's experts on the host."""
    half, batches = shape.local_experts // 2, []
    for _ in range(CALLS):
        x, _, weights, _ = data.random_inputs(shape, 1, device)
        gpu, host = torch.randperm(half), half + torch.randperm(half)
        ids = torch.cat((gpu[: shape.top_k - on_host], host[:on_host]))
        batches.append((x, ids[None].int().to(device), weights))
    return batches


def one_token(layers: list[om.Hybrid], shape: Shape, on_host: int, device: torch.device) -> None:
    batches = one_token_batches(shape, on_host, device)
    host_batches = [[tensor.cpu() for tensor in batch] for batch in batches]
    calls: dict[str, Call] = {
        "gpu": lambda i: layers[i % len(layers)].gpu_experts(*batches[i]),
        "host": lambda i: layers[i % len(layers)].cpu_experts(*host_batches[i]),
        "hybrid": lambda i: layers[i % len(layers)](*batches[i]),
    }
    gpu, host, both = microseconds(calls, ROUNDS, CALLS, device).values()
    print(
        f"{on_host:>7} {gpu:>10.0f} {host:>10.0f} {both:>10.0f} {both - max(gpu, host):>10.0f} "
        f"{error(layers[0], batches[0]):>8.2%}"
    )


def replayed_us(call: Call) -> float:
    """The median time of one, in a CUDA graph of many."""
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for index in range(CALLS):
            call(index)
    for _ in range(4 * ROUNDS):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / CALLS)
    return statistics.median(times)


def in_graphs(layers: list[om.Hybrid], shape: Shape, on_host: int, device: torch.device) -> None:
    batches = one_token_batches(shape, on_host, device)
    gpu = replayed_us(lambda i: layers[i % len(layers)].gpu_experts(*batches[i]))
    both = replayed_us(lambda i: layers[i % len(layers)](*batches[i]))
    print(f"{on_host:>7} {gpu:>10.1f} {both:>10.1f}")


def round_trip(shape: Shape, device: torch.device) -> None:
    """With nothing on the GPU to hide it, and little or nothing for the host to do."""
    tiny = om.Experts(torch.randn(1, 32, 16), torch.randn(1, 16, 16))
    layer = om.Hybrid(None, tiny, threads=1)
    x, weights = torch.randn(1, 16, device=device), torch.ones(1, shape.top_k, device=device)
    for name, first in (("no expert", 1), ("a tiny expert", 0)):
        ids = first + torch.arange(shape.top_k, device=device)[None]
        us = replayed_us(lambda _, ids=ids: layer(x, ids, weights))
        print(f"To the host and back, for {name}: {us:.1f}")


def prompt(layers: list[om.Hybrid], shape: Shape, tokens: int, device: torch.device) -> None:
    batches = [data.random_inputs(shape, tokens, device)[:3] for _ in layers]

    def way(stream: bool | None) -> Call:
        own = [dataclasses.replace(layer, stream=stream) for layer in layers]
        return lambda index: own[index](*batches[index])

    calls = {str(stream): way(stream) for stream in (False, True, None)}
    times = microseconds(calls, 2, len(layers), device).values()
    cells = " ".join(f"{us / 1e3:>10.2f}" for us in times)
    print(f"{tokens:>7} {cells} {error(layers[0], batches[0]):>8.2%}")


@torch.inference_mode()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-30b")
    parser.add_argument("--tokens", type=int, nargs="*", default=[64, 256, 1024, 4096])
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    device = machine.select_device(options.device)
    shape = SHAPES[options.shape]
    shape = dataclasses.replace(shape, experts=shape.local_experts)
    half = shape.experts // 2
    copies = min(max(COLD_BYTES // (half * shape.expert_bytes) + 1, 3), 4)
    layers = [split(data.random_experts(shape, device), range(half)) for _ in range(copies)]
    print(machine.describe(device)["device"], machine.describe(torch.device("cpu")), sep="\n")

    print("\nOne token, in microseconds, by how many of its experts are on the host")
    print("experts  GPU alone host alone     hybrid      extra    error")
    for on_host in (0, shape.top_k // 2, shape.top_k):
        one_token(layers, shape, on_host, device)
    if device.type == "cuda":
        print("\nThe same in a CUDA graph\nexperts  GPU alone     hybrid")
        for on_host in (0, shape.top_k // 2, shape.top_k):
            in_graphs(layers, shape, on_host, device)
        round_trip(shape, device)
    print("\nPrompts, in milliseconds")
    print(" tokens    on host   streamed    default    error")
    for tokens in options.tokens:
        prompt(layers, shape, tokens, device)


if __name__ == "__main__":
    main()
