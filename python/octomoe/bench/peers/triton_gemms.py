"""The two GEMMs of an engine's Triton kernel, alone. vLLM's and SGLang's share their ancestry."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import octomoe as om
from octomoe.bench.data import Inputs, stacked_weights
from octomoe.bench.peers.contender import Contender, Run, Setting
from octomoe.bench.peers.steps import quantize_rows, sort_slots, swiglu

Config = dict[str, Any]

#: The engines ship the most tuning files for this card, and its best tiles often suit others.
BEST_COVERED = "NVIDIA_H200"


class Gemm(NamedTuple):
    weight: om.Weight
    config: Config
    rows_in_order: bool  #: Whether the rows between the GEMMs are sorted, for TMA.
    down: bool
    ids: torch.Tensor
    arguments: dict[str, Any]  #: Those that both engines name alike.


class Engine(NamedTuple):
    invoke: Callable[[Gemm], object]
    #: A card's tuning file for gate/up, or down: the configuration for each token count.
    tuned: Callable[[str, om.Weight, bool], dict[int, Config] | None]
    #: For tokens and top_k.
    default: Callable[[om.Weight, int, int], Config]


def is_per_channel(weight: om.Weight) -> bool:
    return weight.scale is not None and weight.scale.dim() == 2


def _prepare(
    engine: Engine,
    copies: Sequence[om.Experts],
    configs: tuple[Config, Config | None],
    call: int,
    batch: Inputs,
) -> Run:
    import triton.language

    gate_up, down = stacked_weights(copies[call % len(copies)])
    block = configs[0]["BLOCK_SIZE_M"]
    down_config = configs[0] | (configs[1] or {}) | {"BLOCK_SIZE_M": block}
    in_order = bool(configs[1] and configs[1].get("USE_TMA") and down.block)
    order = sort_slots(batch.ids, len(down.data), block)
    between = (len(order.slots), 1) if in_order else batch.ids.shape
    preactivations = batch.x.new_zeros(*between, gate_up.data.shape[1])
    partials = batch.x.new_zeros(*batch.ids.shape, down.data.shape[1])

    def gemm(weight: om.Weight, config: Config, rows: torch.Tensor, out: torch.Tensor) -> Gemm:
        codes, scales = quantize_rows(rows, weight)
        arguments = {
            "A": codes,
            "B": weight.data,
            "C": out,
            "A_scale": scales,
            "B_scale": weight.scale,
            "topk_weights": batch.weights,
            "sorted_token_ids": order.slots,
            "expert_ids": order.block_experts,
            "num_tokens_post_padded": order.slots.new_tensor([len(order.slots)]),
            "mul_routed_weight": weight is down,
            "top_k": 1 if weight is down else batch.ids.shape[1],
            "compute_type": triton.language.bfloat16,
            "use_fp8_w8a8": True,
            "use_int8_w8a8": False,
            "use_int8_w8a16": False,
            "use_int4_w4a16": False,
            "per_channel_quant": is_per_channel(weight),
            "block_shape": weight.block and list(weight.block),
        }
        return Gemm(weight, config, in_order, weight is down, batch.ids, arguments)

    first = gemm(gate_up, configs[0], batch.x, preactivations)
    engine.invoke(first)
    second = gemm(down, down_config, swiglu(preactivations.flatten(0, 1)), partials)

    def timed() -> None:
        engine.invoke(first)
        engine.invoke(second)

    def result() -> torch.Tensor:
        timed()
        return partials.sum(dim=1)

    return Run(timed, result)


def contender(name: str, engine: Engine, copies: Sequence[om.Experts]) -> Contender:
    """It tries the engine's own choice for this card, and that for BEST_COVERED."""
    down = copies[0].down
    card = torch.cuda.get_device_name(down.data.device).replace(" ", "_")

    def settings(batch: Inputs, _: bool) -> list[Setting]:
        tokens, top_k = batch.ids.shape

        def nearest(card: str, for_down: bool) -> Config | None:
            table = engine.tuned(card, down, for_down)
            return table[min(table, key=lambda size: abs(size - tokens))] if table else None

        tried: list[tuple[Config, Config | None]] = []
        for each in (card, BEST_COVERED):
            first = nearest(each, False) or engine.default(down, tokens, top_k)
            for configs in ((first, None), (first, nearest(each, True))):
                if configs not in tried:
                    tried.append(configs)
        return [functools.partial(_prepare, engine, copies, configs) for configs in tried]

    return Contender(name, settings, gemms_only=True)
