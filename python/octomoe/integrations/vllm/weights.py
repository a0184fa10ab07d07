"""A vLLM layer's parameters, in the checkpoint's own form and under vLLM's names."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octomoe.compat._description import Matrices
from octomoe.integrations._plugins import Unsupported

_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_COMPRESSED_TENSORS = {
    "CompressedTensorsW8A8Fp8MoEMethod": "fp8",
    "CompressedTensorsW8A8Int8MoEMethod": "int8",
}


@dataclass(frozen=True)
class Scheme:
    format: str | None = None
    scales: str | None = None  #: One for each "tensor", "channel" or "block".
    block: tuple[int, int] | None = None
    scale_name: str = "weight_scale"
    has_input_scales: bool = False  #: They are loaded, since the checkpoint has them, but not used.

    @staticmethod
    def of(method: Any) -> "Scheme":
        """From the method that vLLM would use."""
        name = type(method).__name__
        block = getattr(method, "weight_block_size", None)
        block = None if block is None else (block[0], block[1])
        if name == "UnquantizedFusedMoEMethod":
            return Scheme()
        if name == "Fp8MoEMethod":
            static = method.quant_config.activation_scheme == "static"
            scales = "block" if block else "tensor"
            return Scheme("fp8", scales, block, method.weight_scale_name, static)
        if name in _COMPRESSED_TENSORS and method.weight_quant.symmetric:
            strategy = method.weight_quant.strategy
            scales, static = getattr(strategy, "value", strategy), method.static_input_scales
            return Scheme(_COMPRESSED_TENSORS[name], scales, block, has_input_scales=static)
        raise Unsupported(f"the plugin does not load the weights of {name}")

    def __str__(self) -> str:
        if self.format is None:
            return "unquantised weights"
        return f"{self.format} weights with a scale for each {self.scales}"

    def offsets(self, moe: Any) -> tuple[int, int]:
        """Where this rank starts inside a block: of gate's and up's rows, and of down's columns."""
        start = moe.tp_rank * moe.intermediate_size_per_partition
        return (start % self.block[0], start % self.block[1]) if self.block else (0, 0)

    def create(
        self, layer: Any, experts: int, dtype: torch.dtype, attributes: dict[str, Any]
    ) -> None:
        """`attributes`, with vLLM's loader among them, go on every parameter."""
        moe = layer.moe_config
        hidden, intermediate = moe.hidden_dim, moe.intermediate_size_per_partition
        halves = 2 if moe.is_act_and_mul else 1

        def add(name: str, value: Tensor, **more: Any) -> None:
            parameter = torch.nn.Parameter(value, requires_grad=False)
            vars(parameter).update(attributes | more)
            layer.register_parameter(name, parameter)

        stored = dtype if self.format is None else _DTYPES[self.format]
        shapes = {"w13": (halves * intermediate, hidden), "w2": (hidden, intermediate)}
        for name, (rows, cols) in shapes.items():
            add(f"{name}_weight", torch.empty(experts, rows, cols, dtype=stored))
            if moe.has_bias:
                add(f"{name}_bias", torch.zeros(experts, rows, dtype=dtype))
            if self.has_input_scales:
                add(f"{name}_input_scale", torch.ones(experts, dtype=torch.float32))
        if self.format is None:
            return

        loader = attributes["weight_loader"]
        grids: dict[str, tuple[int, ...]] = {"w13": (halves,), "w2": ()}
        if self.scales == "channel":
            grids = {name: (rows, 1) for name, (rows, _) in shapes.items()}
        elif self.block:
            rows, cols = self.block
            grids = {
                "w13": (halves * len(_own_blocks(moe, rows)), -(-hidden // cols)),
                "w2": (-(-hidden // rows), len(_own_blocks(moe, cols))),
            }
            loader = _block_loader(loader, moe, self.block)
        for name, grid in grids.items():
            scale = torch.ones(experts, *grid, dtype=torch.float32)
            add(f"{name}_{self.scale_name}", scale, quant_method=self.scales, weight_loader=loader)

    def matrices(self, layer: Any) -> tuple[Matrices, Matrices]:
        """The parameters as they are now: reloading may have replaced them."""

        def describe(name: str, offset: tuple[int, int]) -> Matrices:
            scale = getattr(layer, f"{name}_{self.scale_name}", None)
            data, bias = getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_bias", None)
            return Matrices(data, scale, None, bias, self.block, self.format, offset)

        row, col = self.offsets(layer.moe_config)
        return describe("w13", (row, 0)), describe("w2", (0, col))


def _own_blocks(moe: Any, size: int) -> range:
    """Those along the intermediate axis that this rank touches. Neighbours may share one."""
    shard = moe.intermediate_size_per_partition
    return range(moe.tp_rank * shard // size, -(-(moe.tp_rank + 1) * shard // size))


def _block_loader(loader: Callable[..., Any], moe: Any, block: tuple[int, int]) -> Any:
    """vLLM's loader takes an equal share for each rank, so it gets ours as every rank's."""

    @functools.wraps(loader)
    def load(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        axis = -1 if shard_id == "w2" else -2
        blocks = -(-moe.intermediate_size // block[axis])
        if loaded_weight.dim() < 2 or loaded_weight.shape[axis] != blocks:
            raise ValueError(
                f"octomoe: {weight_name} has shape {list(loaded_weight.shape)} in the checkpoint, "
                f"but needs {blocks} blocks along the intermediate size, {moe.intermediate_size}."
            )
        own = _own_blocks(moe, block[axis])
        shares = torch.cat([loaded_weight.narrow(axis, own.start, len(own))] * moe.tp_size, axis)
        return loader(param, shares, weight_name, shard_id, *args, **kwargs)

    return load
