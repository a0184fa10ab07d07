"""How a checkpoint says that it is quantised. Each matrix's own tensors say the rest."""

from dataclasses import dataclass

from octomoe.checkpoint.config import Keys

_METHODS = ("fp8", "compressed-tensors", "mxfp4", "gptq", "awq")
_PACKINGS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


@dataclass(frozen=True)
class Scheme:
    method: str | None = None
    format: str = "bf16"  #: That of the routed experts.
    scales: str = "block"  #: Or "channel" or "tensor". Groups are blocks of one row.
    block: tuple[int, int] | None = None  #: If it spans rows.
    group: int | None = None  #: The columns that share a scale, if not a whole row.
    weight_only: bool = True
    symmetric: bool = True
    reordered: bool = False  #: Whether a group's columns are scattered.
    zero_shift: int = 0  #: What the stored zero points are too small by.


def read_scheme(keys: Keys) -> Scheme:
    if not keys.values:
        return Scheme()
    method = keys.choice("quant_method", _METHODS)
    if method == "mxfp4":
        return Scheme(method, "mxfp4")
    if method == "fp8":
        block = _block(keys, "weight_block_size")
        fp4 = keys.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4"
        return Scheme(
            method,
            "mxfp4" if fp4 else "fp8",
            "block" if block else "tensor",
            block,
            weight_only=False,
        )
    return _compressed(keys) if method == "compressed-tensors" else _int4(keys, method)


def _block(keys: Keys, key: str) -> tuple[int, int] | None:
    block = keys.get(key, [])
    if block and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise keys.error(key, "two positive integers")
    return (block[0], block[1]) if block else None


def _group(keys: Keys) -> int | None:
    return keys.size("group_size") if keys.get("group_size", -1) != -1 else None


def _int4(keys: Keys, method: str) -> Scheme:
    if keys.get("bits", 0) != 4:
        raise keys.error("bits", "4")
    if method == "awq":
        if keys.get("version", "gemm").lower() != "gemm":
            raise keys.error("version", "gemm")
        return Scheme(method, "int4", group=_group(keys), symmetric=False)
    key = "checkpoint_format" if "checkpoint_format" in keys.values else "format"
    return Scheme(
        method,
        "int4",
        group=_group(keys),
        symmetric=keys.get("sym", False),
        reordered=keys.get("desc_act", False)
        and _group(keys) is not None
        and not keys.get("static_groups", False),
        zero_shift=int(keys.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"),
    )


def _compressed(keys: Keys) -> Scheme:
    packing = keys.choice("format", _PACKINGS)
    if keys.get("transform_config", {}):
        raise keys.error("transform_config", "empty: rotated weights cannot be read")
    keys.inner("sparsity_config").choice("format", ("dense",), "dense")
    groups = keys.inner("config_groups")
    if not groups.values:
        return Scheme("compressed-tensors")
    # A group that names the experts comes before one for every linear layer.
    names = sorted(groups.values, key=lambda name: _rank(groups.inner(name).get("targets", [])))
    group = groups.inner(names[0])
    weights = group.inner("weights")
    packing = group.choice("format", _PACKINGS, packing)
    kind = weights.choice("type", ("float", "int"), "int"), weights.get("num_bits", 8)
    formats = {("float", 8): "fp8", ("float", 4): "mxfp4", ("int", 4): "int4"}
    formats["int", 8] = "uint8" if packing == "pack-quantized" else "int8"
    if kind not in formats:
        raise weights.error("num_bits", "4 or 8")
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"))
    return Scheme(
        "compressed-tensors",
        formats[kind],
        "block" if strategy == "group" else strategy,
        _block(weights, "block_structure"),
        _group(weights),
        weight_only=not group.get("input_activations", {}),
        symmetric=weights.get("symmetric", True),
        reordered=weights.values.get("actorder") in (True, "group", "dynamic"),
    )


def _rank(targets: list[object]) -> int:
    text = " ".join(map(str, targets))
    if "expert" in text.replace("shared_expert", ""):
        return 0
    return 1 if "mlp" in text or "Linear" in text else 2
