"""One MoE block of a checkpoint, or a rank's part of it."""

import dataclasses
import functools
import os
from typing import Any

import torch
from torch import Tensor

from octomoe import _arguments as arguments
from octomoe.checkpoint.blocks import Block, moe_layers
from octomoe.checkpoint.config import router_of
from octomoe.checkpoint.family import Family, StoredNorm
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.stacks import ExpertsReader
from octomoe.checkpoint.storage import Storage
from octomoe.experts import PRECISIONS, Experts
from octomoe.hybrid import placement, slices
from octomoe.hybrid.experts import Hybrid
from octomoe.layer import Layer
from octomoe.router import Router
from octomoe.stages import LATENT_PLACES, Latent, Norm, Norms

#: What each norm needs whole. The first two rule out a part of the experts, and all four a shard.
_NORMALISED = {
    "sum": "the routed experts' sum",
    "output": "its result",
    "expert": "each expert's result",
    "shared": "the shared expert's result",
}


def load(
    path: str | os.PathLike[str],
    layer: int,
    *,
    device: str | torch.device = "cpu",
    experts: range | None = None,
    shard: tuple[int, int] | None = None,
    gpu_bytes: int | None = None,
    counts: Any = None,
    precision: str | None = None,
) -> Layer:
    """One MoE block of a Hugging Face checkpoint, in the checkpoint's own format.

    The results of a layer's parts add up to the whole layer's. Where a norm would spoil that, the
    split is refused.

    Args:
        path: A folder, or a name on the Hub.
        experts: Those to hold. The part with expert 0 also has the shared expert.
        shard: `(rank, world)`: a slice of every expert's `intermediate`. Rank 0 has down's bias.
        gpu_bytes: What the routed experts may take on `device`, or wherever the layer is moved. If
            they need more, the layer has a `Hybrid`, with the rest in host memory.
        counts: `[experts over all ranks]`: how often each is used. The most used go on the GPU.
        precision: That of the routed experts, in place of the one that the checkpoint declares.
            `"a16"` holds for the shared expert too.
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
    if precision is not None:
        arguments.choice("load", "precision", precision, PRECISIONS)
    part = (0, 1) if shard is None else _rank_and_world(shard)
    index, files = arguments.integer("load", "layer", layer), Files(path)
    layers = moe_layers(files)
    if index not in layers:
        raise ValueError(
            f"load: layer is {index}, but must be one that has a router in {files.name}: "
            f"{', '.join(map(str, layers)) or 'none'}."
        )
    storage = Storage(files)
    block = Block(storage, index, *layers[index])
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
    _refuse_split(block.config, held != every, part[1] > 1)
    return _Part(storage, block, where, held, part, precision).layer(gpu_bytes, uses)


def _rank_and_world(shard: object) -> tuple[int, int]:
    if isinstance(shard, tuple | list) and len(shard) == 2:
        rank, world = (arguments.integer("load", "each of shard", number) for number in shard)
        if 0 <= rank < world:
            return rank, world
    raise ValueError(
        f"load: shard is {shard!r}, but must be (rank, world), with 0 <= rank < world."
    )


def _refuse_split(config: Family, by_experts: bool, by_shard: bool) -> None:
    for place, what in _NORMALISED.items():
        if place in config.norms and (by_shard or (by_experts and place in ("sum", "output"))):
            raise ValueError(
                f"load: {'shard' if by_shard else 'experts'} asks for a part, but this model "
                f"normalises {what}, so the parts would not add up to the layer."
            )


class _Part:
    """Some experts of a block, or a shard of them, with what goes round them."""

    def __init__(
        self,
        storage: Storage,
        block: Block,
        device: torch.device,
        held: range,
        shard: tuple[int, int],
        precision: str | None,
    ) -> None:
        self._storage, self._block, self._config = storage, block, block.config
        self._device, self._held, self._shard = device, held, shard
        self._precision = precision
        #: Only this part has the terms that are added once.
        self._is_first = held.start == 0 and shard[0] == 0
        self._logits = block.config.experts + block.config.zero_experts
        #: The tensors and modules that are known, and that this part has no use for.
        self._unneeded: set[str] = set()

    def layer(self, gpu_bytes: int | None, counts: Tensor) -> Layer:
        """The small tensors come first, so that a wrong size is found before much is allocated."""
        config, block = self._config, self._block
        options = self._routing() | self._stages()
        router = options["router_weight"]
        reader = ExpertsReader(self._storage, block, self._shard, router, shared=False)
        options |= self._shared(router)
        if config.shared_averaged and block.shared_names():
            rule = options["router"]
            options["router"] = dataclasses.replace(rule, scale=rule.scale / 2)
            options["shared_scale"] = 0.5
        experts = self._routed(reader, gpu_bytes, counts)
        self._refuse_unread()
        return Layer(experts=experts, weight_on=config.weight_on, **options)

    def _routing(self) -> dict[str, Any]:
        config, block, files = self._config, self._block, self._storage.files
        weight, bias = block.linear(block.router, self._logits, config.hidden)
        bias_name = f"{block.router}.bias"
        selection = block.selection_bias() if config.selection_bias else None
        if bias is not None and not config.biased and selection != bias_name:
            raise ValueError(
                f"{files.name} has a tensor of unknown use, {bias_name}: this family's router has "
                "no such bias."
            )
        router = router_of(config)
        options: dict[str, Any] = {
            "router_weight": self._placed(weight).float() * config.logit_scale,
            "logit_cap": config.logit_cap or None,
            "zero_experts": config.zero_experts if self._is_first else 0,
        }
        if config.biased:
            options["router_bias"] = self._vector(bias_name, self._logits)
        if config.expert_scale_name:
            name = block.find(config.expert_scale_name)
            options["expert_scale"] = self._vector(name, self._logits)
        if table := files.first_of(f"{block.router}.tid2eid"):
            options["token_experts"] = self._token_experts(table)
            self._unneeded.update([selection] if selection else [])
        elif selection and config.select_by_logits:
            shift = self._vector(selection, self._logits)
            options["selector"] = Router(config.top_k, score="none", renormalize=False, bias=shift)
        elif selection:
            router = dataclasses.replace(router, bias=self._vector(selection, self._logits))
        return options | {"router": router}

    def _token_experts(self, name: str) -> Tensor:
        table, config = self._storage.tensor(name), self._config
        with self._storage.files.blamed_for(name):
            if (
                table.dtype not in (torch.int16, torch.int32, torch.int64)
                or table.shape[1:] != (config.top_k,)
                or not len(table)
                or not 0 <= table.min() <= table.max() < config.experts
            ):
                raise ValueError(
                    f"it is {table.dtype} {list(table.shape)}, but must be [vocabulary, "
                    f"{config.top_k}] integers from 0 to {config.experts - 1}."
                )
        return self._placed(table)

    def _stages(self) -> dict[str, Any]:
        config, block = self._config, self._block
        options: dict[str, Any] = {}
        if config.latent:
            down_name, up_name = map(block.find, config.latent_names)
            down, down_bias = block.linear(down_name, config.latent, config.hidden)
            up, up_bias = block.linear(up_name, config.hidden, config.latent)
            options["latent"] = Latent(
                self._placed(down),
                self._placed(up),
                down_bias=None if down_bias is None else self._placed(down_bias),
                up_bias=self._placed(up_bias) if up_bias is not None and self._is_first else None,
            )
        norms = {place: self._norm(place, stored) for place, stored in config.norms.items()}
        if self._held.start:
            norms.pop("shared", None)
        if norms:
            options["norms"] = Norms(**norms)
        if config.output_bias_name:
            bias = self._vector(block.find(config.output_bias_name), config.hidden)
            options["output_bias"] = bias if self._is_first else None
        return options

    def _norm(self, place: str, stored: StoredNorm) -> Norm:
        config, block = self._config, self._block
        size = config.expert_hidden if place in LATENT_PLACES else config.hidden
        shapes = [(size,), (self._logits, size)] if place == "expert" else [(size,)]
        gain = self._placed(block.floats(block.find(*stored.names), *shapes)).float()
        gain = (gain + stored.gain_offset) * (size**-0.5 if stored.over_root_size else 1)
        return Norm(gain, eps=stored.eps, gain_on=stored.gain_on)

    def _shared(self, router: Tensor) -> dict[str, Any]:
        """It goes with expert 0. For a model with none, transformers may save an empty one."""
        config, block = self._config, self._block
        names = block.shared_names()
        gate = block.find(config.shared_gate_name) if names and config.shared_gate_name else None
        if self._held.start or not names:
            self._unneeded.update(names, [gate] if gate else [])
            return {}
        if not block.shared()[-1].cols:
            for matrix in block.shared():
                block.floats(f"{matrix.name}.weight", (matrix.rows, matrix.cols))
            self._unneeded.update([gate] if gate else [])
            return {}
        options: dict[str, Any] = {}
        if gate:
            weight, bias = block.linear(gate, 1, config.hidden)
            if bias is not None:
                raise ValueError(
                    f"{self._storage.files.name} has a tensor of unknown use, {gate}.bias."
                )
            options["shared_gate"] = self._placed(weight[0])
        reader = ExpertsReader(self._storage, block, self._shard, router, shared=True)
        precision = "a16" if self._precision == "a16" else None
        shared = reader.read(range(1), slices.allocating_on(self._device), precision)
        return options | {"shared": shared}

    def _routed(
        self, reader: ExpertsReader, gpu_bytes: int | None, counts: Tensor
    ) -> Experts | Hybrid:
        held, total = self._held, self._config.experts
        read = functools.partial(reader.read, precision=self._precision)
        if gpu_bytes is not None:
            one = read(held[:1], slices.allocating_on(torch.device("cpu")))
            uses = counts[None, held.start : held.stop]
            (resident,) = placement.choose([(len(held), slices.expert_bytes(one))], gpu_bytes, uses)
            if len(resident) < len(held):
                ids = [held[index] for index in resident]
                return placement.build(read, held, ids, total, self._device)
        allocate = slices.allocating_on(self._device)
        return read(held, allocate, first_expert=held.start, num_experts=total)

    def _refuse_unread(self) -> None:
        block, config = self._block, self._config
        self._unneeded.update(
            matrix.name.format(expert)
            for matrix in block.routed()
            if not matrix.stacked
            # transformers 5.17 saves a gate and an up, which it never reads, for zero experts too.
            for expert in range(config.experts + config.zero_experts)
            if expert not in self._held
        )

        def is_unneeded(name: str) -> bool:
            return not self._unneeded.isdisjoint((name, name.rpartition(".")[0]))

        for module in sorted(block.modules):
            self._storage.refuse_unread(module, is_unneeded)

    def _vector(self, name: str, size: int) -> Tensor:
        return self._placed(self._block.floats(name, (size,), (1, size))).float().flatten()

    def _placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device).contiguous()
