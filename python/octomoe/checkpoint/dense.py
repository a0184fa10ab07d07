"""A checkpoint's tensors other than its routed experts, with any quantised matrix expanded."""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from octomoe.checkpoint.files import Files
from octomoe.checkpoint.methods import find_description
from octomoe.checkpoint.schemes.parts import SCALE_KEYS, described
from octomoe.checkpoint.storage import Storage

_PACKED_KEYS = ("weight_packed", "qweight")
#: What engines quantise their attention's cache with.
_CACHE_KEYS = ("k_scale", "v_scale", "q_scale", "k_zero_point", "v_zero_point", "prob_scale")


def readers(storage: Storage, routed: Collection[str]) -> dict[str, Callable[[], Tensor]]:
    """For each name that an unquantised checkpoint would have, a function that reads it."""
    files = storage.files
    names = files.shards.keys() - routed
    found: dict[str, Callable[[], Tensor]] = {}
    if find_description(files) is not None:
        names = {name for name in names if name.rpartition(".")[2] not in _CACHE_KEYS}
        for module in sorted({name.rpartition(".")[0] for name in names}):
            if _is_quantized(files, module):
                names -= {*files.under(module)} - {f"{module}.bias"}
                found[f"{module}.weight"] = functools.partial(_expanded, storage, module)
    return found | {name: functools.partial(_plain, files, name) for name in names}


def _is_quantized(files: Files, module: str) -> bool:
    if files.first_of(*(f"{module}.{key}" for key in _PACKED_KEYS)):
        return True
    has_scale = files.first_of(*(f"{module}.{key}" for key in SCALE_KEYS)) is not None
    return has_scale and f"{module}.weight" in files.shards


def _plain(files: Files, name: str) -> Tensor:
    tensor = files.tensor(name)
    if tensor.itemsize == 1 and tensor.dtype != torch.bool and tensor.dim() > 1:
        with files.blamed_for(name):
            raise ValueError(f"it is {described(tensor)}, but is no linear layer with scales.")
    return tensor


def _expanded(storage: Storage, module: str) -> Tensor:
    values, _ = storage.dense(module, *_size(storage.files, module))
    storage.refuse_unread(module, lambda name: name.rpartition(".")[2] in _CACHE_KEYS)
    return values


def _size(files: Files, module: str) -> tuple[int, int]:
    """A quantised matrix's rows and columns, however it is packed."""

    def shape(*keys: str) -> tuple[int, ...]:
        name = files.first_of(*(f"{module}.{key}" for key in keys))
        return () if name is None else files.shape(name)

    codes, scales = shape(*_PACKED_KEYS, "weight"), shape(*SCALE_KEYS)
    if shape("weight_shape") == (2,):
        rows, cols = files.tensor(f"{module}.weight_shape").tolist()
        return rows, cols
    if len(codes) != 2 or 0 in codes or (shape("qweight") and len(scales) != 2):
        raise ValueError(f"{files.name}, {module}: it has shape {list(codes)}, but is quantised.")
    if shape("qweight") and codes[1] != scales[1]:  # AWQ packs the rows.
        return scales[1], codes[0]
    if shape("qweight"):  # GPTQ packs the columns as it does the zero points.
        fields = round(codes[1] / (shape("qzeros") or (codes[1] / 8,))[-1])
        return codes[1], (shape("g_idx") or (codes[0] * fields,))[0]
    name = files.first_of(f"{module}.weight_packed") or f"{module}.weight"
    if files.tensor(name, 0).dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        return codes[0], codes[1]
    # Two codes share a byte: neighbouring rows in ModelOpt's INT4, and otherwise columns.
    return (2 * codes[0], codes[1]) if scales[:1] == (2 * codes[0],) else (codes[0], 2 * codes[1])
