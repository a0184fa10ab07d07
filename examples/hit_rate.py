"""Prints how many of a trained model's chosen experts are on the GPU, as its text changes.

    python examples/hit_rate.py [--tokens 1024]

It downloads IBM's Granite 3.1 1B-A400M (2.7 GB), and needs transformers and accelerate but no GPU.
The texts come with Python. Their routing is recorded, and then played a token at a time through
Hybrids of tiny experts, which a Rebalancer moves as it would real ones.
"""

import argparse
import html.entities
import inspect
import statistics
import sysconfig
import textwrap
import threading
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoTokenizer

import octomoe as om
from octomoe.hybrid.placement import split

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS = 32


def texts() -> list[str]:
    return [
        topics["types"],
        inspect.getsource(textwrap),
        Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(),
        inspect.getsource(html.entities),
        topics["execmodel"],
        inspect.getsource(threading),
    ]


def record(tokens: int) -> Tensor:
    """`[texts, tokens, layers, top_k]`."""
    model = om.integrations.transformers.from_pretrained(MODEL, dtype=torch.float32).model
    tokenizer, chosen = AutoTokenizer.from_pretrained(MODEL), []
    for layer in model.layers:
        layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, a: chosen.append(a[1]))
    for text in texts():
        model(tokenizer(text, return_tensors="pt").input_ids[:, :tokens], use_cache=False)
    return torch.stack(chosen).unflatten(0, (-1, len(model.layers))).transpose(1, 2)


def fixed(ids: Tensor, resident: Tensor) -> float:
    """`ids` are one layer's."""
    return torch.isin(ids, resident).float().mean().item()


def following(ids: Tensor, count: int) -> tuple[float, float]:
    """The hit rate, and the experts moved for each token."""
    tiny = om.Experts(torch.ones(EXPERTS, 2, 8), torch.ones(EXPERTS, 8, 1))
    layer, x, weights = split(tiny, range(count)), torch.ones(1, 8), torch.ones(1, ids.shape[1])
    rebalancer, hits, moved = om.Rebalancer(layer), 0, 0
    for token in ids.split(1):
        hits += int((layer.gpu_experts.expert_map[token] >= 0).sum())
        layer(x, token, weights)
        moved += rebalancer.step()
    return hits / ids.numel(), moved / len(ids)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    routing = record(parser.parse_args().tokens)
    torch.set_num_threads(1)
    print("on the GPU  first experts  first text's  following use  moves a token and layer")
    for count in (EXPERTS // 8, EXPERTS // 4, EXPERTS // 2):
        rows = []
        for ids in routing.unbind(2):
            favourites = ids[0].flatten().bincount(minlength=EXPERTS).topk(count).indices
            every = ids.flatten(0, 1)
            first = torch.arange(count)
            rows.append((fixed(every, first), fixed(every, favourites), *following(every, count)))
        *rates, moves = map(statistics.fmean, zip(*rows, strict=True))
        print(f"{count:>4} of {EXPERTS}", *(f"{rate:>14.0%}" for rate in rates), f"{moves:>24.3f}")


if __name__ == "__main__":
    main()
