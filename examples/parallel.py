"""Runs one MoE block of a checkpoint over several ranks, and compares it with the whole block.

    torchrun --nproc-per-node 8 examples/parallel.py Qwen/Qwen3-30B-A3B-FP8 --layer 5
    torchrun --nproc-per-node 2 examples/parallel.py FOLDER --layer 5 --device cpu

Each GPU has one rank, on NCCL. CPU ranks use Gloo.
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import octomoe as om
from octomoe.distributed import ExpertParallel, TensorParallel


def in_a16(experts: om.Experts) -> om.Experts:
    """With 8-bit activations, a part's roundings differ from the whole's by several percent."""
    return dataclasses.replace(experts, precision="a16")


def compare(name: str, parallel: Callable[..., torch.Tensor], whole: om.Layer, seed: int) -> None:
    """On the tokens of that seed."""
    torch.manual_seed(seed)
    x = torch.randn(16 + seed, whole.router_weight.shape[1]).to(whole.router_weight.device)
    inputs = (x.bfloat16(), *whole.route(x))
    result = parallel(*inputs, weight_on=whole.weight_on).float()
    expected = in_a16(whole.experts)(*inputs, weight_on=whole.weight_on).float()
    worst = ((result - expected).norm(dim=1) / expected.norm(dim=1)).max()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(f"{name:<28} the worst token is off by {worst:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a checkpoint's folder, or a name on the Hub")
    parser.add_argument("--layer", type=int, required=True)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(minutes=30))
    rank, world = dist.get_rank(), dist.get_world_size()
    load = functools.partial(om.load, options.model, options.layer, device=options.device)
    whole = load()  # Only to compare with. Every part has the router too.

    # Each rank has a share of the experts, and its own tokens.
    total = len(whole.router_weight)
    share = in_a16(load(experts=range(total * rank // world, total * (rank + 1) // world)).experts)
    compare("ExpertParallel, all_to_all", ExpertParallel(share), whole, seed=rank)
    fixed = ExpertParallel(share, mode="all_gather", max_tokens=16 + world)
    compare("ExpertParallel, all_gather", fixed, whole, seed=rank)

    # Each rank has a slice of every expert, and the same tokens.
    sliced = in_a16(load(shard=(rank, world)).experts)
    compare("TensorParallel", TensorParallel(sliced), whole, seed=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
