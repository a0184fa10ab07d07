"""Reading a checkpoint's description of its quantisation, with a function for each exporter."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable

from octomoe.checkpoint.config import Keys
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.checkpoint.rules import Rule, Rules, Targets, is_routed

_MODELOPT_FILE = "hf_quant_config.json"
#: The files that engines look in when config.json has nothing, and whose each is.
_OWN_FILES = {
    _MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}
#: Unless `expert_dtype` says otherwise, these models' FP8 checkpoints have FP4 experts.
_FP4_BY_DEFAULT = ("deepseek_v4", "deepseek_v41")

_MX_BLOCK = (1, 32)
_MXFP4 = Rule("mxfp4", block=_MX_BLOCK)
_MXFP4_A8 = dataclasses.replace(_MXFP4, weight_only=False)
_MXFP8 = Rule("fp8", block=_MX_BLOCK, weight_only=False)
#: Its four-bit activations are Blackwell's. Elsewhere they keep 16 bits.
_NVFP4 = Rule("nvfp4", block=(1, 16))
_BLOCK_FP8 = Rule("fp8", block=(128, 128), weight_only=False)


def read_rules(files: Files) -> Rules:
    keys = find_description(files)
    return Rules() if keys is None else _METHODS[keys.choice("quant_method", tuple(_METHODS))](keys)


def find_description(files: Files) -> Keys | None:
    """From the places where vLLM and SGLang look, in their order."""
    whole = Keys(f"{files.path(CONFIG)}: ", files.json(CONFIG))
    text = whole.inner("text_config")
    inline = (
        whole.inner("quantization_config"),
        text.inner("quantization_config"),
        whole.inner("compression_config"),
    )
    keys = next((keys for keys in inline if keys.values), None)
    if keys is None:
        name = next(filter(files.has, _OWN_FILES), None)
        return None if name is None else _own_file(files, name)
    if "quant_algo" in keys.values or "quantization" in keys.values:
        lacks_layers = _algorithm(keys) == "MIXED_PRECISION" and not keys.get(
            "quantized_layers", {}
        )
        if lacks_layers and files.has(_MODELOPT_FILE):
            return _own_file(files, _MODELOPT_FILE)
        return Keys(keys.where, keys.values | {"quant_method": "modelopt"})
    model = whole.values | text.values
    usual = "fp4" if model.get("model_type") in _FP4_BY_DEFAULT else None
    return Keys(keys.where, {"expert_dtype": model.get("expert_dtype") or usual} | keys.values)


def _own_file(files: Files, name: str) -> Keys:
    values = files.json(name)
    method = "awq" if "w_bit" in values else _OWN_FILES[name]
    return Keys(f"{files.path(name)}: ", {"quant_method": method} | values)


def _refused(keys: Keys, key: str, expected: str) -> Rule:
    """An error that matters only if a matrix needs this rule."""
    return Rule(refusal=str(keys.error(key, expected)))


def _required(rule: Rule) -> Rule:
    if rule.refusal:
        raise ValueError(rule.refusal)
    return rule


def _block(keys: Keys, key: str) -> tuple[int, int] | None:
    block = keys.get(key, [])
    if block and (len(block) != 2 or any(type(size) is not int or size < 1 for size in block)):
        raise keys.error(key, "two positive integers")
    return (block[0], block[1]) if block else None


def _group(keys: Keys, key: str = "group_size") -> tuple[int, int] | None:
    """None if a whole row shares a scale."""
    return None if keys.get(key, -1) in (-1, 0) else (1, keys.size(key))


def _strings(keys: Keys, key: str) -> list[str]:
    strings = keys.get(key, [])
    if not all(isinstance(string, str) for string in strings):
        raise keys.error(key, "a list of strings")
    return strings


def _pattern(keys: Keys, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{keys.where}{key} has {pattern!r}, which is no regular expression: {error}."
        ) from None


def _ignored(keys: Keys, *lists: str) -> Targets[bool]:
    """From lists of names, of shell patterns and of regular expressions that start with `re:`."""
    ignored = Targets[bool]()
    for key in lists:
        for name in _strings(keys, key):
            if name.startswith("re:") or "*" in name:
                text = name[3:] if name.startswith("re:") else fnmatch.translate(name)
                ignored.patterns.append((_pattern(keys, key, text), True))
            else:
                ignored.names[name] = True
    return ignored


def _refuse_rotation(keys: Keys, *names: str) -> None:
    for name in names:
        if keys.values.get(name):
            raise keys.error(name, "empty: rotated weights cannot be read")


def _with_experts(default: Rule, routed: Rule, keys: Keys) -> Rules:
    targets = Targets({}, [(re.compile(r".*\.experts\b"), routed)])
    return Rules(default, targets, _ignored(keys, "modules_to_not_convert", "ignored_layers"))


def _fp8(keys: Keys) -> Rules:
    if "weight_scale_semantics" in keys.values:  # GPTQModel's FP8 has the same tensor names.
        raise keys.error("weight_scale_semantics", "absent: scales that divide cannot be read")
    block = _block(keys, "weight_block_size")
    rule = Rule("fp8", "block" if block else "tensor", block, weight_only=False, packing="fp8")
    key = "store_dtype" if keys.values.get("store_dtype") else "expert_dtype"
    routed = {"fp8": rule, "fp4": _MXFP4_A8, "mxfp4": _MXFP4_A8, "nvfp4": _NVFP4}
    return _with_experts(rule, routed[keys.choice(key, tuple(routed), "fp8")], keys)


def _w4afp8(keys: Keys) -> Rules:
    rule = Rule("int4", block=_group(keys) or (1, 128), weight_only=False, packing="w4afp8")
    return _with_experts(dataclasses.replace(_BLOCK_FP8, packing="w4afp8"), rule, keys)


def _uniform(rule: Rule) -> Callable[[Keys], Rules]:
    return lambda keys: _with_experts(rule, rule, keys)


def _integers(keys: Keys, packing: str) -> Rule:
    """GPTQ's settings, which AWQ and AutoRound share."""
    bits, group = ("w_bit", "q_group_size") if "w_bit" in keys.values else ("bits", "group_size")
    formats = {4: "int4"} if packing == "awq" else {4: "int4", 8: "uint8"}
    if keys.get(bits, 0) not in formats:
        return _refused(keys, bits, " or ".join(map(str, formats)))
    block = _group(keys, group)
    return Rule(
        formats[keys.get(bits, 0)],
        "block" if block else "channel",
        block,
        symmetric=packing != "awq" and keys.get("sym", False),
        reordered=bool(block) and keys.get("desc_act", False) > keys.get("static_groups", False),
        packing=packing,
    )


def _overridden(keys: Keys, table: str, name: str) -> Keys:
    own = keys.inner(table).inner(name)
    return Keys(own.where, keys.values | {k: v for k, v in own.values.items() if v is not None})


def _gptq(keys: Keys) -> Rules:
    key = "checkpoint_format" if "checkpoint_format" in keys.values else "format"
    packing = keys.choice(key, ("gptq", "gptq_v2"), "gptq")
    if keys.get("is_marlin_format", False):
        raise keys.error("is_marlin_format", "false")
    return _with_dynamic(keys, packing)


def _awq(keys: Keys) -> Rules:
    for key in ("version", "format", "checkpoint_format"):
        if keys.get(key, "gemm").lower() != "gemm":
            raise keys.error(key, "gemm")
    return _with_dynamic(keys, "awq")


def _with_dynamic(keys: Keys, packing: str) -> Rules:
    """GPTQModel's `dynamic` has other settings for `+:` patterns, and none for `-:` patterns."""
    _refuse_rotation(keys, "rotation")
    _refuse_rotation(keys.inner("meta"), "rotation")
    default = _required(_integers(keys, packing))
    rules = Rules(default, ignored=_ignored(keys, "modules_to_not_convert"))
    for name in keys.get("dynamic", {}):
        pattern = _pattern(keys, "dynamic", name.removeprefix("+:").removeprefix("-:"))
        own = Rule(packing=packing)
        if not name.startswith("-:"):
            own = _integers(_overridden(keys, "dynamic", name), packing)
        rules.targets.patterns.append((pattern, own))
    return rules


_AUTO_ROUND_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def _auto_round(keys: Keys) -> Rules:
    _refuse_rotation(keys, "rotation_config", "rotation_configs", "hadamard_config")
    rules = Rules(_auto_round_rule(keys))
    for name in keys.get("extra_config", {}):
        rule = _auto_round_rule(_overridden(keys, "extra_config", name))
        if re.fullmatch(r"[\w.]+", name):
            rules.targets.names[name] = rule
        else:
            rules.targets.patterns.append((_pattern(keys, "extra_config", f".*(?:{name})"), rule))
    return rules


def _auto_round_rule(keys: Keys) -> Rule:
    kind, bits = keys.get("data_type", "int"), keys.get("bits", 0)
    weight_only = keys.get("act_bits", 16) > 8
    if bits >= 16:
        return Rule()
    if kind.startswith("nv_fp") and bits == 4:
        return _NVFP4
    if kind.startswith("mx_fp") and bits in (4, 8):
        return dataclasses.replace(_MXFP4 if bits == 4 else _MXFP8, weight_only=weight_only)
    if kind.startswith("fp") and bits == 8:
        size = keys.values.get("group_size")
        block = _block(keys, "group_size") if isinstance(size, list) else _group(keys)
        scales = "block" if block else "tensor" if size == 0 else "channel"
        return Rule("fp8", scales, block, weight_only)
    if not kind.startswith("int"):
        return _refused(keys, "data_type", "int, fp8, nv_fp, or mx_fp with 4 or 8 bits")
    # Files from before `packing_format` name a kernel, whose name gives the packing.
    backend = keys.get("backend", "auto").split(":")
    usual = next((f"auto_round:{name}" for name in ("gptq", "awq") if name in backend), None)
    usual = usual or ("auto_round" if backend[0] == "auto_round" else "auto")
    packing = keys.choice("packing_format", tuple(_AUTO_ROUND_PACKINGS), usual)
    return _integers(keys, _AUTO_ROUND_PACKINGS[packing])


_MODELOPT = {
    "NONE": Rule(),
    "FP8": Rule("fp8", "tensor", weight_only=False),
    "W8A16_FP8": Rule("fp8", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Rule("fp8", "channel", weight_only=False),
    "FP8_PB_WO": _BLOCK_FP8,  # Engines round its activations, despite the name.
    "FP8_BLOCK_SCALES": _BLOCK_FP8,
    "MXFP8": _MXFP8,
    "MXFP4": _MXFP4,
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": _MXFP4_A8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W8A16": Rule("int8", "channel"),
    "W8A8_SQ_PER_CHANNEL": Rule("int8", "channel", weight_only=False),
    "INT8_PB_WO": Rule("int8", block=(1, 128)),
    "W4A16_AWQ": Rule("int4", block=(1, 128), packing="modelopt"),
}


def _algorithm(keys: Keys) -> str:
    return keys.get("quant_algo", "none").upper()


def _modelopt(keys: Keys) -> Rules:
    keys = keys.inner("quantization") if "quantization" in keys.values else keys
    rules = Rules(ignored=_ignored(keys, "exclude_modules", "ignore"))
    if _algorithm(keys) != "MIXED_PRECISION":
        rules.default = _modelopt_rule(keys)
        return rules
    rules.default = Rule(block=_block(keys, "weight_block_size"))
    layers = keys.inner("quantized_layers")
    for name in layers.values:
        rule = rules.targets.names[name] = _modelopt_rule(layers.inner(name))
        rules.routed = rules.routed or (rule if is_routed(name) else None)
    return rules


def _modelopt_rule(keys: Keys) -> Rule:
    if _algorithm(keys) not in _MODELOPT:
        return _refused(keys, "quant_algo", f"one of {', '.join(_MODELOPT)}")
    rule = _MODELOPT[_algorithm(keys)]
    if rule.block and (group := _group(keys)):
        return dataclasses.replace(rule, block=group if rule.block[0] == 1 else (group[1],) * 2)
    return rule


_COMPRESSED_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


def _compressed_tensors(keys: Keys) -> Rules:
    _refuse_rotation(keys, "transform_config")
    keys.inner("sparsity_config").choice("format", ("dense",), "dense")
    _required(_compressed_format(keys))
    rules = Rules(ignored=_ignored(keys, "ignore"))
    groups = keys.inner("config_groups")
    for group in map(groups.inner, groups.values):
        rule = _compressed_rule(group, keys.get("format", "dense"))
        for target in _strings(group, "targets"):
            if target.startswith("re:"):
                rules.targets.patterns.append((_pattern(group, "targets", target[3:]), rule))
            elif target == "Linear":
                rules.default = rule
            else:
                rules.targets.names[target] = rule
            # A target may also be a class, such as Qwen3MoeExperts.
            rules.routed = rules.routed or (rule if is_routed(target.lower()) else None)
    return rules


def _compressed_format(keys: Keys) -> Rule:
    if keys.get("format", "dense") not in _COMPRESSED_FORMATS:
        return _refused(keys, "format", f"one of {', '.join(_COMPRESSED_FORMATS)}")
    return Rule()


def _compressed_rule(group: Keys, packing: str) -> Rule:
    weights = group.inner("weights")
    if (rule := _compressed_format(group)).refusal or not weights.values:
        return rule
    kind = weights.choice("type", ("float", "int"), "int"), weights.get("num_bits", 8)
    formats = {("float", 8): "fp8", ("float", 4): "mxfp4", ("int", 4): "int4"}
    formats["int", 8] = "uint8" if group.get("format", packing) == "pack-quantized" else "int8"
    if kind not in formats:
        return _refused(weights, "num_bits", "4 or 8")
    if formats[kind] == "mxfp4" and weights.get("group_size", 32) == 16:
        return _NVFP4
    strategy = weights.get("strategy", "group" if _group(weights) else "tensor")
    if strategy not in ("tensor", "channel", "group", "block"):
        return _refused(weights, "strategy", "tensor, channel, group or block")
    return Rule(
        formats[kind],
        "block" if strategy == "group" else strategy,
        _block(weights, "block_structure") or _group(weights),
        weight_only=not group.get("input_activations", {}),
        symmetric=weights.get("symmetric", True),
        reordered=weights.values.get("actorder") in (True, "group", "dynamic"),
    )


_METHODS: dict[str, Callable[[Keys], Rules]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _uniform(Rule("fp8", "channel", weight_only=False)),
    "mxfp8": _uniform(_MXFP8),
    "mxfp4": _uniform(_MXFP4),
    "w4afp8": _w4afp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "modelopt": _modelopt,
}
