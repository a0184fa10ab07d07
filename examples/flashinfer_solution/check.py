"""Checks and times the solution at the benchmark's 19 sequence lengths.

From examples/, run `python -m flashinfer_solution.check`. The tensors are drawn as the benchmark
draws its own, but its logits and biases are recorded files, and ours are random.
"""

import argparse
import functools
import sys
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flashinfer_solution.solution import run
from octomoe.bench.measure import relative_error
from octomoe.bench.timing import microseconds_per_call

SEQUENCE_LENGTHS = (1, 7, 14, 15, 16, 32, *range(52, 60), 62, 80, 901, 11948, 14107)
EXPERTS, HELD, BLOCK, FACTOR = 256, 32, 128, 2.5


class Tolerance(NamedTuple):
    absolute: float
    relative: float
    share: float  #: Of the elements, which must be within one or the other.


CONTEST, DEFAULT = Tolerance(1, 0.3, 0.9), Tolerance(0.01, 0.01, 0.95)


def _codes(*shape: int, device: str) -> Tensor:
    return torch.randn(shape, device=device).clamp_(-2, 2).to(torch.float8_e4m3fn)


def random_weights(device: str, hidden: int = 7168, intermediate: int = 2048) -> list[Tensor]:
    """Half of the scales are negative."""
    return [
        tensor
        for rows, cols in ((2 * intermediate, hidden), (hidden, intermediate))
        for tensor in (
            _codes(HELD, rows, cols, device=device),
            torch.randn(HELD, rows // BLOCK, cols // BLOCK, device=device),
        )
    ]


def random_tokens(tokens: int, device: str, hidden: int = 7168) -> list[Tensor]:
    return [
        torch.randn(tokens, EXPERTS, device=device),
        torch.randn(EXPERTS, device=device).bfloat16() / 100,
        _codes(tokens, hidden, device=device),
        torch.randn(hidden // BLOCK, tokens, device=device),
    ]


def _routing(logits: Tensor, bias: Tensor) -> Tensor:
    """Each token's share for every expert."""
    scores = logits.sigmoid()
    groups = (scores + bias).unflatten(1, (8, -1))
    strength = groups.topk(2).values.sum(2, keepdim=True)
    kept = strength >= strength.topk(4, dim=1).values[:, -1:]
    ids = groups.where(kept, -torch.inf).flatten(1).topk(8).indices
    return torch.zeros_like(scores).scatter(1, ids, functional.normalize(scores.gather(1, ids), 1))


def reference(
    logits: Tensor,
    bias: Tensor,
    codes: Tensor,
    scale: Tensor,
    w1: Tensor,
    w1_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    offset: int,
    factor: float,
) -> Tensor:
    """The definition in FP32 and plain PyTorch, rounded once."""

    def values(codes: Tensor, scale: Tensor) -> Tensor:
        return codes.float() * scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    x = codes.float() * scale.T.repeat_interleave(BLOCK, 1)
    result = torch.zeros_like(x)
    for expert, shares in enumerate(_routing(logits, bias).T[offset : offset + HELD]):
        if len(rows := shares.nonzero()[:, 0]):
            up, gate = (x[rows] @ values(w1[expert], w1_scale[expert]).T).chunk(2, dim=1)
            down = (functional.silu(gate) * up) @ values(w2[expert], w2_scale[expert]).T
            result[rows] += factor * shares[rows, None] * down
    return result.bfloat16()


def matched(result: Tensor, expected: Tensor, tolerance: Tolerance) -> float:
    """The share of the elements that pass. NaN and infinity fail them all."""
    error, size = (result.float() - expected.float()).abs(), expected.float().abs() + 1e-8
    passes = (error <= tolerance.absolute) | (error <= tolerance.relative * size)
    return float(passes.float().mean()) if result.isfinite().all() else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=SEQUENCE_LENGTHS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.lengths) < 1:
        parser.error(f"a length is {min(options.lengths)}, but must be 1 or more.")
    torch.manual_seed(0)
    device, weights = torch.device(options.device), random_weights(options.device)
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU")
    print("tokens  experts  microseconds  L2 error  contest  default")
    failed = []
    for tokens in options.lengths:
        inputs = random_tokens(tokens, options.device) + weights
        # The busiest rank: at one token, half of them have nothing to do.
        chosen = (_routing(*inputs[:2]) > 0).unflatten(1, (-1, HELD))
        rank = int(chosen.sum((0, 2)).argmax())
        result, expected = (f(*inputs, rank * HELD, FACTOR) for f in (run, reference))
        call = functools.partial(run, *inputs, rank * HELD, FACTOR)
        time = microseconds_per_call([call] * (4 if device.type == "cuda" else 1), device)
        contest, default = (matched(result, expected, each) for each in (CONTEST, DEFAULT))
        print(
            f"{tokens:6} {int(chosen[:, rank].any(0).sum()):8} {time:13.1f} "
            f"{relative_error(result, expected):9.2%} {contest:8.1%} {default:8.1%}"
        )
        failed += [tokens] * (contest < CONTEST.share)
    sys.exit(f"These lengths miss the contest's tolerance: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
