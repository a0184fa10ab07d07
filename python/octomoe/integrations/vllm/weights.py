"""A vLLM layer's parameters, under vLLM's names and in the form that our kernels read.

What a checkpoint packs otherwise is converted as each tensor is loaded. Nothing is processed
afterwards, so a reload is a copy into the same memory.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octomoe.compat._description import Matrices
from octomoe.integrations._plugins import as_every_ranks, shard_blocks
from octomoe.integrations.vllm.schemes import Scheme, Stored
from octomoe.weight import CODE_DTYPES, FOUR_BIT

#: From a checkpoint's tensor, its name and its shard ("w1", "w2" or "w3") to what is loaded.
_Step = Callable[[Tensor, str, str], Tensor]


def create(
    layer: Any, scheme: Scheme, experts: int, dtype: torch.dtype, attributes: dict[str, Any]
) -> None:
    """`attributes`, with vLLM's loader among them, go on every parameter."""
    moe = layer.moe_config
    hidden, intermediate = moe.hidden_dim, moe.intermediate_size_per_partition
    halves = 2 if moe.is_act_and_mul else 1
    codes_in_byte = 2 if scheme.format in FOUR_BIT else 1

    def add(name: str, shape: tuple[int, ...], stored: torch.dtype, **more: Any) -> None:
        # Zeros, because vLLM may have padded the sizes, and loads only what the checkpoint has.
        parameter = torch.nn.Parameter(torch.zeros(experts, *shape, dtype=stored), False)
        vars(parameter).update(attributes | more)
        layer.register_parameter(name, parameter)

    def loading(tensor: Stored, *steps: _Step) -> dict[str, Any]:
        if convert := tensor.convert:
            steps = (lambda loaded, *_: convert(loaded), *steps)
        return {"weight_loader": _loader(layer, steps)} if steps else {}

    for name, rows, cols in (("w13", halves * intermediate, hidden), ("w2", hidden, intermediate)):
        stored = dtype if scheme.format is None else CODE_DTYPES.get(scheme.format, torch.uint8)
        shape = (rows, cols // codes_in_byte)
        add(f"{name}_{scheme.data.name}", shape, stored, **loading(scheme.data))
        if moe.has_bias or scheme.may_have_bias:
            add(f"{name}_bias", (rows,), dtype)
        for unused in scheme.unused:
            add(f"{name}_{unused}", (0,), dtype, weight_loader=_loader(layer, None))
        if scheme.format is None:
            continue

        grid = _grid(moe, scheme, name, rows)
        steps = [functools.partial(_own_scales, moe, scheme.block)] if scheme.block else []
        more = loading(scheme.scale, *steps) | {"quant_method": scheme.scales}
        add(f"{name}_{scheme.scale.name}", grid, scheme.scale_dtype or dtype, **more)
        if overall := scheme.global_scale:
            own = loading(overall) | {"quant_method": "tensor"}
            add(f"{name}_{overall.name}", (halves,) * (name == "w13"), torch.float32, **own)
        if scheme.zero:
            more |= loading(scheme.zero, *steps)
            add(f"{name}_{scheme.zero.name}", (rows // codes_in_byte, grid[1]), torch.uint8, **more)


def matrices(layer: Any, scheme: Scheme) -> tuple[Matrices, Matrices]:
    """Gate and up's, and down's, as the parameters are now."""

    def describe(name: str, offset: tuple[int, int]) -> Matrices:
        stored = (scheme.data, scheme.scale, scheme.zero, Stored("bias"), scheme.global_scale)
        data, scale, zero, bias, overall = (
            getattr(layer, f"{name}_{tensor.name}", None) if tensor else None for tensor in stored
        )
        assert data is not None
        if overall is not None and overall.shape[1:] == (1,):  # Without a gate.
            overall = overall[:, 0]
        return Matrices(data, scale, zero, bias, scheme.block, scheme.format, offset, overall)

    moe = layer.moe_config
    start = moe.tp_rank * moe.intermediate_size_per_partition
    rows, cols = scheme.block or (1, 1)
    return describe("w13", (start % rows, 0)), describe("w2", (0, start % cols))


def _grid(moe: Any, scheme: Scheme, name: str, rows: int) -> tuple[int, ...]:
    """The shape of one expert's scales."""
    halves = 2 if moe.is_act_and_mul else 1
    if scheme.block is None:
        return (rows, 1) if scheme.scales == "channel" else (halves,) * (name == "w13")
    block_rows, block_cols = scheme.block
    if name == "w13":
        return halves * len(_own_blocks(moe, block_rows)), -(-moe.hidden_dim // block_cols)
    return -(-rows // block_rows), len(_own_blocks(moe, block_cols))


def _own_blocks(moe: Any, size: int) -> range:
    return shard_blocks(moe.tp_rank, moe.intermediate_size_per_partition, size)


def _own_scales(moe: Any, block: tuple[int, int], scales: Tensor, name: str, shard: str) -> Tensor:
    axis = -1 if shard == "w2" else -2
    if shard not in ("w1", "w2", "w3") or block[axis] == 1:  # gpt-oss cuts its own shards.
        return scales
    own = _own_blocks(moe, block[axis])
    return as_every_ranks(scales, name, axis, block[axis], moe.intermediate_size, own, moe.tp_size)


def _by_shard(moe: Any, tensor: Tensor, name: str, shard: str) -> list[tuple[str, Tensor]]:
    """Llama 4 hands over gate's and up's scales in one, as gate's, if ModelOpt wrote them."""
    is_scale = shard == "w1" and moe.is_act_and_mul and name.endswith("w13_weight_scale")
    if is_scale and tensor.dim() == 3 and tensor.shape[1] == 2 * moe.intermediate_size:
        return list(zip(("w1", "w3"), tensor.chunk(2, 1), strict=True))
    return [(shard, tensor)]


def _loader(layer: Any, steps: tuple[_Step, ...] | None) -> Callable[..., Any]:
    """Takes the steps, on the parameter's device, before vLLM's. With None it keeps nothing."""

    def load(
        layer: Any,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int | None,
        return_success: bool = False,
    ) -> Any:
        if steps is None:
            return True
        if expert_id is None or layer.expert_map_manager.map_global_to_local(expert_id) != -1:
            loaded_weight = loaded_weight.to(param.device)
            for step in steps:
                loaded_weight = step(loaded_weight, weight_name, shard_id)
        for shard, part in _by_shard(layer.moe_config, loaded_weight, weight_name, shard_id):
            done = layer.weight_loader(param, part, weight_name, shard, expert_id, return_success)
        return done

    vars(load)["supports_moe_loading"] = True
    return types.MethodType(load, layer)  # vLLM lets go of a layer that only its methods hold.
