"""A layer's parameters, in the form in which octomoe reads them.

Most are so as SGLang creates them. The others are replaced before anything is loaded, and each gets
a loader that converts a checkpoint's tensor and hands it to SGLang's own. Loading again is then a
copy into the same memory, which captured graphs see.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octomoe import _packing
from octomoe.compat._description import Matrices
from octomoe.integrations._plugins import as_every_ranks, leave_if, multiplier, shard_blocks
from octomoe.integrations.sglang.schemes import Scheme
from octomoe.weight import quantize

_PREFIXES = ("w13", "w2")
_FP8 = torch.float8_e4m3fn

Loader = Callable[..., None]
Converter = Callable[[Tensor], Tensor]
Shapes = list[tuple[int, int, int]]


def adapt(layer: Any, scheme: Scheme) -> None:
    if scheme.packing:
        _replace_words(layer, scheme)
    elif scheme.format == "mxfp4":
        for scale in _both(layer, scheme.scale):
            if scale.dtype == torch.float32:  # DeepSeek-V4's, which the checkpoint has as E8M0.
                scale.data = torch.ones_like(scale, dtype=torch.float8_e8m0fnu)
    elif scheme.format == "nvfp4":
        _adapt_nvfp4(layer, scheme)
    elif scheme.format == "fp8":
        if scheme.is_online:
            _load_unquantised(layer, scheme)
        elif scheme.block and layer.intermediate_size_per_partition % scheme.block[0]:
            _restore_blocks(layer, scheme)


def clear(layer: Any, scheme: Scheme) -> None:
    """Some loaders have the layer checked for NaN among its FP8 numbers before they load."""
    if scheme.format in ("fp8", "nvfp4"):
        for codes in _both(layer, scheme.data if scheme.format == "fp8" else scheme.scale):
            codes.data.zero_()


def finish(layer: Any, scheme: Scheme) -> None:
    """After each load."""
    if scheme.is_online and layer.w2_weight.dtype != _FP8:
        for data, scale in zip(_both(layer, scheme.data), _both(layer, scheme.scale), strict=True):
            data.data, scale.data = _quantized(data.data, scheme)


def names(layer: Any, scheme: Scheme) -> list[str]:
    """Of all the parameters that `matrices` reads."""
    return [f"{p}_{name}" for p in _PREFIXES for name in _roles(layer, scheme) if name is not None]


def matrices(layer: Any, scheme: Scheme) -> tuple[Matrices, Matrices]:
    """Views of the parameters as they are now."""

    def describe(prefix: str, offset: tuple[int, int]) -> Matrices:
        data, scale, zero, bias, overall = (
            name and getattr(layer, f"{prefix}_{name}").data for name in _roles(layer, scheme)
        )
        if scheme.is_online and data.dtype != _FP8:
            return Matrices(data, bias=bias)
        if scheme.format == "mxfp4":
            data = data.view(torch.uint8)
        if overall is not None and overall.shape[1:] == (1,):  # Without a gate.
            overall = overall[:, 0]
        return Matrices(data, scale, zero, bias, scheme.block, scheme.format, offset, overall)

    # SGLang pads MXFP4's shards to whole blocks.
    rows, cols = scheme.block if scheme.block and scheme.format != "mxfp4" else (1, 1)
    start = layer.moe_tp_rank * layer.intermediate_size_per_partition
    return describe("w13", (start % rows, 0)), describe("w2", (0, start % cols))


def _roles(layer: Any, scheme: Scheme) -> tuple[Any, ...]:
    has_bias = layer.with_bias and hasattr(layer, "w2_weight_bias")
    bias = "weight_bias" if has_bias else None
    return scheme.data, scheme.scale, scheme.zero, bias, scheme.global_scale


def _both(layer: Any, name: str | None) -> list[Any]:
    return [getattr(layer, f"{prefix}_{name}") for prefix in _PREFIXES]


def _add(layer: Any, name: str, value: Tensor, loader: Loader) -> None:
    parameter = torch.nn.Parameter(value, requires_grad=False)
    vars(parameter).update(weight_loader=loader, quant_method="group")
    layer.register_parameter(name, parameter)


def _own_blocks(layer: Any, size: int) -> range:
    return shard_blocks(layer.moe_tp_rank, layer.intermediate_size_per_partition, size)


def _block_sizes(layer: Any, scheme: Scheme) -> tuple[int, int]:
    """Along the intermediate axis: of gate's and up's rows, and of down's columns."""
    return scheme.block or (1, layer.intermediate_size_per_partition * layer.moe_tp_size)


def _grids(layer: Any, scheme: Scheme) -> Shapes:
    """The shapes of this rank's scales."""
    experts, hidden = layer.num_local_experts, layer.hidden_size
    rows, cols = scheme.block or (1, hidden)
    own_rows, own_cols = (len(_own_blocks(layer, size)) for size in _block_sizes(layer, scheme))
    halves = 2 if layer.moe_runner_config.is_gated else 1
    return [
        (experts, halves * own_rows, -(-hidden // cols)),
        (experts, -(-hidden // rows), own_cols),
    ]


def _loading_blocks(layer: Any, scheme: Scheme, loader: Loader) -> Loader:
    """A loader for scales, which gives this rank every block that its shard touches."""
    if layer.moe_tp_size == 1 or layer.use_presharded_weights:
        return loader

    def load(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *a: Any, **k: Any
    ) -> None:
        axis = -1 if shard_id == "w2" else -2
        size = _block_sizes(layer, scheme)[axis]
        if size > 1:
            ranks, own = layer.moe_tp_size, _own_blocks(layer, size)
            whole = layer.intermediate_size_per_partition * ranks
            loaded_weight = as_every_ranks(
                loaded_weight, weight_name, axis, size, whole, own, ranks
            )
        loader(param, loaded_weight, weight_name, shard_id, *a, **k)

    return load


def _converting(loader: Loader, convert: Converter) -> Loader:
    def load(param: Tensor, loaded_weight: Tensor, *a: Any, **k: Any) -> None:
        loader(param, convert(loaded_weight.to(param.device)), *a, **k)

    return load


def _adapt_nvfp4(layer: Any, scheme: Scheme) -> None:
    is_swapped = getattr(layer.quant_method, "load_up_proj_weight_first", False)
    leave_if(is_swapped, "SGLang loads up before gate for its NVFP4 runner")
    if scheme.global_scale == "weight_global_scale":
        for overall in _both(layer, scheme.global_scale):
            overall.weight_loader = _converting(overall.weight_loader, multiplier)


def _restore_blocks(layer: Any, scheme: Scheme) -> None:
    """For a shard that ends inside a block, SGLang repeats the scales over smaller blocks.

    Those would rule out 8-bit activations, so the layer gets the checkpoint's blocks back.
    """
    is_refined = getattr(layer.quant_method, "w2_weight_block_size", None) is not None
    leave_if(not is_refined, "gate and up share a scale block")
    loader = _loading_blocks(layer, scheme, layer.w2_weight.weight_loader)
    for scale, grid in zip(_both(layer, scheme.scale), _grids(layer, scheme), strict=True):
        scale.data, scale.weight_loader = scale.new_ones(grid), loader


def _quantized(values: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The codes and scales of one matrix or a stack: MXFP8's, or a scale for each row."""
    stack = values.reshape(-1, *values.shape[-2:]).contiguous()
    weight = quantize(stack, "fp8", scheme.block, scale_dtype=scheme.block and torch.uint8)
    assert weight.scale is not None
    return weight.data.view(values.shape), weight.scale.view(*values.shape[:-1], -1)


def _load_unquantised(layer: Any, scheme: Scheme) -> None:
    """The first load is quantised as a whole by `finish`, and later ones as each matrix comes."""
    loader = layer.w2_weight.weight_loader
    load_scale = _loading_blocks(layer, scheme, loader)

    def load(
        param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, *a: Any, **k: Any
    ) -> None:
        if param.dtype == _FP8 and loaded_weight.dtype != _FP8:
            loaded_weight, scale = _quantized(loaded_weight.to(param.device), scheme)
            name = f"{'w2' if shard_id == 'w2' else 'w13'}_{scheme.scale}"
            load_scale(getattr(layer, name), scale, name, shard_id, *a, **k)
        loader(param, loaded_weight, weight_name, shard_id, *a, **k)

    for data, scale in zip(_both(layer, scheme.data), _both(layer, scheme.scale), strict=True):
        data.weight_loader = load
        vars(scale).update(weight_loader=load_scale, quant_method="group")


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _converters(packing: str | None, bits: int) -> tuple[Converter, Converter, Converter]:
    """For a matrix's codes, scales and zero points."""
    if packing == "compressed-tensors":
        return _packing.as_bytes, _same, _packing.compressed_zeros
    if packing == "w4afp8":  # Two's complement: flipping a code's top bit adds the zero point.
        return lambda codes: codes.view(torch.uint8) ^ 0x88, _same, _same
    if packing == "awq":
        return _packing.awq_codes, torch.t, _packing.awq_zeros
    zeros = functools.partial(_packing.gptq_zeros, bits=bits, v2=packing == "gptq_v2")
    return _packing.gptq_codes, torch.t, zeros


def _replace_words(layer: Any, scheme: Scheme) -> None:
    """SGLang would hold these transposed, or repack them for its kernels."""
    leave_if(layer.with_bias, "SGLang loads no biases beside integer weights")
    empty = getattr(layer, f"w2_{scheme.data}").new_empty(0)
    # Checkpoints also have tensors that say nothing new, for which models expect a parameter.
    for name in list(layer._parameters):
        _add(layer, name, empty, lambda *_, **__: None)
    layer.scheme = None  # By its class, SGLang's loader would transpose.

    def add(name: str | None, shapes: Shapes, dtype: torch.dtype, convert: Converter) -> None:
        loader = layer.weight_loader
        loader = loader if name == scheme.data else _loading_blocks(layer, scheme, loader)
        load = _converting(loader, convert)
        for prefix, shape in zip(_PREFIXES, shapes, strict=True):
            _add(layer, f"{prefix}_{name}", empty.new_zeros(shape, dtype=dtype), load)

    in_byte = 2 if scheme.format == "int4" else 1
    codes, scales, zeros = _converters(scheme.packing, 8 // in_byte)
    grids, widths = (
        _grids(layer, scheme),
        (layer.hidden_size, layer.intermediate_size_per_partition),
    )
    shapes = [(*grid[:2], width // in_byte) for grid, width in zip(grids, widths, strict=True)]
    add(scheme.data, shapes, torch.uint8, codes)
    # AWQ's and GPTQ's scales are FP16, which a model that runs in BF16 would round.
    dtypes = {"compressed-tensors": layer.params_dtype, "w4afp8": torch.float32}
    add(scheme.scale, grids, dtypes.get(str(scheme.packing), torch.float16), scales)
    if scheme.zero:
        shapes = [(experts, rows // in_byte, groups) for experts, rows, groups in grids]
        add(scheme.zero, shapes, torch.uint8, zeros)
