"""One matrix of a checkpoint, in any of its formats, as a Weight of one expert on the CPU."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from octomoe.checkpoint.files import Files
from octomoe.checkpoint.scheme import Scheme
from octomoe.weight import Weight

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

#: For each of a word's eight columns, the nibble that has it.
_IN_ORDER = tuple(range(8))
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def projection_name(projection: str, *, numbered: bool) -> str:
    """A checkpoint's name for gate, up or down."""
    return (
        {"gate": "w1", "up": "w3", "down": "w2"}[projection] if numbered else f"{projection}_proj"
    )


def read_matrix(files: Files, scheme: Scheme, module: str, rows: int, cols: int) -> Weight:
    """That of a linear layer, such as `model.layers.3.mlp.experts.0.up_proj`."""
    name = files.first_of(f"{module}.weight_packed", f"{module}.qweight") or f"{module}.weight"
    data = files.tensor(name)
    if data.dtype in _FLOATS:
        with files.blamed_for(name):
            return _sized(Weight(data[None]), rows, cols)
    suffixes = ("weight_scale_inv", "weight_scale", "scale", "scales")
    scale_name = files.first_of(*(f"{module}.{suffix}" for suffix in suffixes))
    scale = files.tensor(scale_name or f"{module}.{_scale_suffix(scheme)}")
    is_gptq = name.endswith("qweight")

    def extra(gptq_key: str, key: str, *, promised: bool) -> Tensor | None:
        """GPTQ always has these. compressed-tensors has them where a matrix's own scheme does."""
        own = f"{module}.{gptq_key if is_gptq else key}"
        present = not is_gptq and not data.is_floating_point() and own in files.shards
        return files.tensor(own) if promised or present else None

    zero = extra("qzeros", "weight_zero_point", promised=not scheme.symmetric)
    order = extra("g_idx", "weight_g_idx", promised=scheme.reordered)
    with files.blamed_for(name):
        _expect("it", data, 2)
        if is_gptq:
            data, scale, zero = _from_gptq(scheme, data, scale, zero)
            weight = _scaled(scheme, data, scale, zero, "int4")
        elif name.endswith("packed") and data.dtype == torch.int32:
            weight = _from_words(scheme, data, scale, zero, cols)
        elif data.dtype == torch.uint8 or (data.dtype, scheme.format) == (torch.int8, "mxfp4"):
            weight = Weight(data.view(torch.uint8)[None], scale[None], format="mxfp4")
        elif zero is not None:  # Signed codes and zero points, which the library has unsigned.
            weight = _scaled(scheme, _unsigned(data), scale, _unsigned(zero), "uint8")
        else:
            weight = _scaled(scheme, data, scale, None, None)
        return _sized(weight if order is None else _in_column_order(weight, order), rows, cols)


def read_stacked(
    files: Files,
    scheme: Scheme,
    stack: str,
    expert: int,
    rows: int,
    cols: int,
    *,
    scratch: Tensor | None,
    biased: bool,
) -> Weight:
    """One expert's part of a tensor that has all, such as `...experts.down_proj`.

    With `scratch`, which is bytes, floats are stored transposed, and the result lies in it until
    the next call. A fresh copy for each expert would fragment the heap.
    """
    name = files.first_of(f"{stack}_blocks") or stack

    def own(tensor_name: str, dims: int) -> Tensor:
        tensor = files.tensor(tensor_name)
        with files.blamed_for(tensor_name):
            _expect("it", tensor, dims)
            if expert >= len(tensor):
                raise ValueError(f"it has {len(tensor)} experts, but the configuration has more.")
        return tensor[expert]

    bias = own(f"{stack}_bias", 2)[None] if biased else None
    data = own(name, 3 if name == stack else 4)
    scale = None
    if data.dtype not in _FLOATS:
        scale = own(f"{stack}_scale_inv" if name == stack else f"{stack}_scales", 3)
    with files.blamed_for(name):
        if scale is None and scratch is not None:
            room = scratch.resize_(data.nbytes).view(data.dtype).view(1, *data.T.shape)
            weight = Weight(room.copy_(data.T))
        elif scale is None:
            weight = Weight(data[None])
        elif data.dtype == torch.float8_e4m3fn:
            weight = _scaled(scheme, data, scale, None, None)
        else:
            weight = Weight(data.flatten(1).view(torch.uint8)[None], scale[None], format="mxfp4")
        return dataclasses.replace(_sized(weight, rows, cols), bias=bias)


def _scale_suffix(scheme: Scheme) -> str:
    if scheme.method in ("gptq", "awq"):
        return "scales"
    return "weight_scale_inv" if scheme.method == "fp8" and scheme.block else "weight_scale"


def _expect(name: str, tensor: Tensor, dims: int, dtype: torch.dtype | None = None) -> None:
    if tensor.dim() != dims or dtype not in (None, tensor.dtype):
        kind = f" of {dtype}" if dtype else ""
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must have {dims} axes{kind}."
        )


def _sized(weight: Weight, rows: int, cols: int) -> Weight:
    if weight.shape[1:] != (rows, cols):
        raise ValueError(
            f"it is a matrix of {list(weight.shape[1:])}, but the configuration needs "
            f"{[rows, cols]}."
        )
    return weight


def _scaled(
    scheme: Scheme, data: Tensor, scale: Tensor, zero: Tensor | None, format: str | None
) -> Weight:
    block = scheme.block or (scheme.group and (1, scheme.group)) or None
    # Other matrices than the routed experts' may have a scale for each row, or one alone.
    if scale.dim() < 2 or (scale.shape[1] == 1 and len(scale) in (1, len(data))):
        block = None
    shape = (1, *scale.shape) if block else (1, -1)
    if zero is not None and zero.numel() != scale.numel():
        raise ValueError(f"it has {zero.numel()} zero points, but {scale.numel()} scales.")
    zero = None if zero is None else zero.reshape(shape)
    return Weight(data[None], scale.reshape(shape), block=block, zero=zero, format=format)


def _unsigned(codes: Tensor) -> Tensor:
    if codes.dtype != torch.int8:
        raise ValueError(f"it has zero points and {codes.dtype}, but they need int8.")
    return codes.view(torch.uint8) ^ 0x80


def _unpacked(name: str, words: Tensor, bits: int = 4, order: Sequence[int] = _IN_ORDER) -> Tensor:
    """`[rows, words]` as a byte for each code."""
    _expect(name, words, 2, torch.int32)
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return octets
    nibbles = torch.stack((octets & 15, octets >> 4), dim=-1).view(len(words), -1, 8)
    return nibbles[..., list(order)].flatten(1)


def _from_words(
    scheme: Scheme, words: Tensor, scale: Tensor, zero: Tensor | None, cols: int
) -> Weight:
    """compressed-tensors' packing is ours, but for its padding and its zero points."""
    bits = 8 if words.shape[1] == -(-cols // 4) else 4
    if words.shape[1] != -(-cols * bits // 32):
        raise ValueError(
            f"it has {words.shape[1]} words in a row, but the configuration has {cols} columns."
        )
    if zero is not None and zero.dtype == torch.int32:
        zero = _unpacked("its zero point", zero.transpose(0, -1), bits).T[: len(words)]
    elif zero is not None:
        zero = (zero.short() + 2 ** (bits - 1)).byte()
    data = words.view(torch.uint8)[:, : cols * bits // 8]
    return _scaled(scheme, data, scale, zero, "int4" if bits == 4 else "uint8")


def _from_gptq(
    scheme: Scheme, words: Tensor, scale: Tensor, zero: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Both store the transpose. A word of GPTQ has eight of its rows, and of AWQ eight columns."""
    _expect("its scale", scale, 2)
    order = _AWQ_ORDER if scheme.method == "awq" else _IN_ORDER
    if scheme.method == "awq":
        codes = _unpacked("it", words, 4, order)
        data = (codes[0::2] | codes[1::2] << 4).T.contiguous()
    else:
        data = _unpacked("it", words.T, 8)
    if zero is not None:
        zero = ((_unpacked("its zero point", zero, 4, order) + scheme.zero_shift) & 15).T
    return data, scale.T, zero


def _in_column_order(weight: Weight, groups: Tensor) -> Weight:
    """Each column has a group of its own choosing. No kernel takes that, so it becomes BF16."""
    assert weight.scale is not None
    _, rows, cols = weight.shape
    scale = weight.scale.reshape(1, rows, -1)
    if groups.shape != (cols,) or not 0 <= groups.min() <= groups.max() < scale.shape[2]:
        raise ValueError(
            f"its g_idx must give each of {cols} columns one of {scale.shape[2]} groups."
        )
    zero = None if weight.zero is None else weight.zero.reshape(scale.shape)[..., groups.long()]
    each = dataclasses.replace(weight, scale=torch.ones(1), zero=None, block=None).dequantize()
    if zero is not None:
        each += (8 if weight.format == "int4" else 128) - zero.float()
    return Weight((each * scale[..., groups.long()]).bfloat16())
