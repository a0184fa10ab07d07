"""One MoE block of a checkpoint, or a rank's part of it."""

import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from octomoe import _arguments as arguments
from octomoe.checkpoint import cutting
from octomoe.checkpoint.config import read_config
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.matrices import projection_name, read_matrix, read_stacked
from octomoe.checkpoint.scheme import read_scheme
from octomoe.experts import Experts
from octomoe.hybrid import placement, slices
from octomoe.hybrid.experts import Hybrid
from octomoe.layer import Layer
from octomoe.weight import Weight

_MODELS = ("model.", "language_model.model.", "model.language_model.", "")
_BLOCKS = ("mlp", "block_sparse_moe", "feed_forward", "ffn")
_PROJECTIONS = ("gate", "up", "down")

#: Shards are cut at multiples of this, which keeps every format aligned for the fast kernels.
_SHARD_UNIT = 32

#: From an expert to its _PROJECTIONS.
Reader = Callable[[int], Sequence[Weight]]


def load(
    path: str | os.PathLike[str],
    layer: int,
    *,
    device: str | torch.device = "cpu",
    experts: range | None = None,
    shard: tuple[int, int] | None = None,
    gpu_bytes: int | None = None,
    counts: Any = None,
) -> Layer:
    """One MoE block of a Hugging Face checkpoint, in the checkpoint's own format.

    The results of a layer's parts add up to the whole layer's.

    Args:
        path: A folder, or a name on the Hub.
        experts: Those to hold. The part with expert 0 also has the shared expert.
        shard: `(rank, world)`: a slice of every expert's `intermediate`. Rank 0 has down's bias.
        gpu_bytes: What the routed experts may take on `device`, or wherever the layer is moved. If
            they need more, the layer has a `Hybrid`, with the rest in host memory.
        counts: `[experts over all ranks]`: how often each is used. The most used go on the GPU.
    """
    if not isinstance(path, str | os.PathLike):
        raise arguments.wrong_type("load", "path", path, "a str or a path")
    try:
        where = torch.device(device)
    except (RuntimeError, TypeError):
        where = torch.device("meta")
    gpus = torch.cuda.device_count() if where.type == "cuda" else 0
    if where.type != "cpu" and (where.index or 0) >= gpus:
        raise ValueError(
            f"load: device is {device!r}, but must be cpu, or a GPU that PyTorch sees."
        )
    placement.check_budget("load", gpu_bytes, counts)
    rank, world = (0, 1) if shard is None else _rank_and_world(shard)
    block = _Block(Files(path), arguments.integer("load", "layer", layer), where, rank, world)
    every = range(block.config.experts)
    held = every if experts is None else experts
    if (
        not isinstance(held, range)
        or not held
        or held.step != 1
        or held != every[held.start : held.stop]
    ):
        raise ValueError(
            f"load: experts is {experts!r}, but must be a consecutive part of {every}."
        )
    uses = placement.checked_counts("load", counts, len(every))
    return block.layer(held, gpu_bytes, uses)


def _rank_and_world(shard: object) -> tuple[int, int]:
    if isinstance(shard, tuple | list) and len(shard) == 2:
        rank, world = (arguments.integer("load", "each of shard", number) for number in shard)
        if 0 <= rank < world:
            return rank, world
    raise ValueError(
        f"load: shard is {shard!r}, but must be (rank, world), with 0 <= rank < world."
    )


def routers(files: Files) -> dict[int, str]:
    """The router's module, in each layer that has one."""
    found = {}
    for name in files.shards:
        model, _, rest = name.partition("layers.")
        index, _, inner = rest.partition(".")
        if model in _MODELS and index.isdecimal() and inner in _ROUTER_WEIGHTS:
            found[int(index)] = name.removesuffix(".weight")
    return dict(sorted(found.items()))


_ROUTER_WEIGHTS = {
    f"{block}.{name}.weight" for block, name in itertools.product(_BLOCKS, ("gate", "router"))
}


class _Block:
    def __init__(
        self, files: Files, layer: int, device: torch.device, rank: int, world: int
    ) -> None:
        self.config = read_config(files)
        self._scheme = read_scheme(self.config.quantization)
        self._files, self._device, self._rank, self._world = files, device, rank, world
        found = routers(files)
        if layer not in found:
            layers = ", ".join(map(str, found)) or "none"
            raise ValueError(
                f"load: layer is {layer}, but must be one that has a router in {files.name}: "
                f"{layers}."
            )
        self._allocate = slices.allocating_on(device)
        self._scratch = [torch.empty(0, dtype=torch.uint8, device="cpu") for _ in range(2)]
        self._router = found[layer]
        self._name = self._router.rpartition(".")[0]

    def layer(self, held: range, gpu_bytes: int | None, counts: torch.Tensor) -> Layer:
        config, files = self.config, self._files
        self._part(config.intermediate)  # Refuses too many shards before anything is read.
        router = config.router
        table = files.first_of(f"{self._router}.tid2eid")
        if config.has_selection_bias and table is None:
            usual = "e_score_correction_bias"
            key = "bias" if files.first_of(f"{self._router}.bias") else usual
            router = dataclasses.replace(
                router, bias=self._router_tensor(key, config.experts).float()
            )
        router_weight = self._router_tensor("weight", config.experts, config.hidden)
        router_bias = self._router_tensor("bias", config.experts) if config.is_gpt_oss else None
        token_experts = (
            self._router_tensor("tid2eid", len(files.tensor(table)), router.top_k)
            if table
            else None
        )
        if self._scheme.reordered:
            warnings.warn(
                f"{files.name} has scattered groups (activation order), so its experts become "
                "BF16.",
                stacklevel=3,
            )

        shared = None
        if config.shared_intermediate and held.start == 0:
            module = f"{self._name}.shared_expert{'' if config.is_llama4 else 's'}"
            read = self._separate(lambda _: module, config.shared_intermediate)
            shared = self._experts(read, range(1), config.shared_intermediate, self._allocate)
        stacked = files.first_of(
            *(f"{self._name}.experts.down_proj{end}" for end in ("", "_blocks"))
        )
        read = (
            self._stacked
            if stacked
            else self._separate(
                lambda expert: f"{self._name}.experts.{expert}", config.intermediate
            )
        )
        return Layer(
            router_weight,
            router,
            self._routed(read, held, gpu_bytes, counts),
            router_bias=router_bias,
            shared=shared,
            token_experts=token_experts,
            weight_on="input" if config.is_llama4 else "output",
        )

    def _routed(
        self, read: Reader, held: range, gpu_bytes: int | None, counts: torch.Tensor
    ) -> Experts | Hybrid:
        config = self.config

        def gather(ids: Sequence[int], allocate: slices.Allocate, **options: Any) -> Experts:
            return self._experts(read, ids, config.intermediate, allocate, **options)

        if gpu_bytes is not None:
            size = slices.expert_bytes(gather(held[:1], slices.allocating_on(torch.device("cpu"))))
            uses = counts[None, held.start : held.stop]
            (resident,) = placement.choose([(len(held), size)], gpu_bytes, uses)
            if len(resident) < len(held):
                ids = [held[index] for index in resident]
                return placement.build(gather, held, ids, config.experts, self._device)
        return gather(held, self._allocate, first_expert=held.start, num_experts=config.experts)

    def _router_tensor(self, key: str, *shape: int) -> torch.Tensor:
        name = f"{self._router}.{key}"
        tensor = self._files.tensor(name)
        with self._files.blamed_for(name):
            if tensor.shape != shape or tensor.itemsize == 1:
                raise ValueError(
                    f"it is {tensor.dtype} {list(tensor.shape)}, but must be {list(shape)}, and "
                    "not quantised."
                )
        return tensor.to(self._device, copy=True)

    def _separate(self, module_of: Callable[[int], str], intermediate: int) -> Reader:
        numbered = any(name.startswith(f"{module_of(0)}.w1.") for name in self._files.shards)

        def read(expert: int, projection: str) -> Weight:
            name = projection_name(projection, numbered=numbered)
            sizes = (intermediate, self.config.hidden)
            rows, cols = sizes[::-1] if projection == "down" else sizes
            return read_matrix(self._files, self._scheme, f"{module_of(expert)}.{name}", rows, cols)

        return lambda expert: [read(expert, projection) for projection in _PROJECTIONS]

    def _stacked(self, expert: int) -> list[Weight]:
        config, size = self.config, self.config.intermediate
        shapes = {"gate_up": (2 * size, config.hidden), "down": (config.hidden, size)}
        both, down = (
            read_stacked(
                self._files,
                self._scheme,
                f"{self._name}.experts.{name}_proj",
                expert,
                *shape,
                scratch=scratch if config.is_gpt_oss or config.is_llama4 else None,
                biased=config.is_gpt_oss,
            )
            for (name, shape), scratch in zip(shapes.items(), self._scratch, strict=True)
        )
        halves = (
            (slice(0, 2 * size, 2), slice(1, 2 * size, 2))
            if config.is_gpt_oss
            else (slice(0, size), slice(size, 2 * size))
        )
        return [*(cutting.cut_rows(both, half) for half in halves), down]

    def _part(self, intermediate: int) -> slice:
        units = -(-intermediate // _SHARD_UNIT)
        if self._world > units:
            raise ValueError(
                f"load: shard has a world of {self._world}, but an intermediate of "
                f"{intermediate} allows at most {units}."
            )
        start, stop = (
            units * rank // self._world * _SHARD_UNIT for rank in (self._rank, self._rank + 1)
        )
        return slice(start, min(stop, intermediate))

    def _experts(
        self,
        read: Reader,
        held: Sequence[int],
        intermediate: int,
        allocate: slices.Allocate,
        **options: Any,
    ) -> Experts:
        part = self._part(intermediate)

        def own(expert: int) -> tuple[Weight, ...]:
            with self._files.kept_open():
                gate, up, down = read(expert)
            bias = None if self._rank else down.bias
            return (
                cutting.cut_rows(gate, part),
                cutting.cut_rows(up, part),
                dataclasses.replace(cutting.cut_cols(down, part), bias=bias),
            )

        names = [f"{self._files.name}, {self._name}: {name}" for name in _PROJECTIONS]
        gate, up, down = cutting.stack(own, held, allocate, names)
        precision = "a16" if self._scheme.weight_only else "auto"
        return Experts(
            (gate, up), down, activation=self.config.activation, precision=precision, **options
        )
