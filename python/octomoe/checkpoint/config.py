"""What config.json says of a model's MoE blocks."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

from octomoe.activation import Activation
from octomoe.checkpoint.families import ALIASES, FAMILIES, REFUSED
from octomoe.checkpoint.family import Family, Sizes
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.router import Router
from octomoe.stages import LEAST_EPS

T = TypeVar("T", int, float, bool, str, list[Any], dict[str, Any])

#: Where a multimodal model keeps its language model's configuration.
_NESTS = ("thinker_config", "text_config", "language_config", "llm_config")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "situ": "situ",
}
_FP32_LIMIT = 2.0**127
#: The least and the most of each integer.
_RANGES = {
    "experts": (1, 4096),
    "top_k": (1, 64),
    "hidden": (1, 131072),
    "intermediate": (1, 131072),
    "latent": (0, 131072),
    "zero_experts": (0, 4095),
    "groups": (1, 4096),
    "top_groups": (1, 4096),
    "shared": (0, 131072),
}
#: What a null stands for, where it switches something off. Elsewhere it stands for the default.
_OFF = {
    **dict.fromkeys(("renormalize", "selection_bias"), False),
    **dict.fromkeys(("groups", "top_groups"), 1),
    **dict.fromkeys(("shared", "latent", "zero_experts"), 0),
    **dict.fromkeys(("limit", "shared_limit", "logit_cap", "gate_cap", "up_cap"), 0.0),
    "scale": 1.0,
}
#: The keys for the sizes of a model of no known family.
_ANY_FAMILY = Family(
    keys={
        "experts": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"),
        "top_k": ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k"),
        "hidden": ("hidden_size",),
        "intermediate": ("moe_intermediate_size", "intermediate_size"),
    }
)


@dataclass(frozen=True)
class Keys:
    """An object in a JSON file, whose errors name the file and the key."""

    where: str
    values: dict[str, Any]

    def get(self, key: str, default: T) -> T:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise self.error(key, f"a {type(default).__name__}")
        result: T = value
        return result

    def size(self, *keys: str) -> int:
        """The first of these that is there."""
        key = next((key for key in keys if self.values.get(key) is not None), keys[0])
        if self.get(key, 0) < 1:
            raise self.error(key, "a positive integer")
        return self.get(key, 0)

    def choice(self, key: str, choices: tuple[str, ...], default: str = "") -> str:
        if self.get(key, default) not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")
        return self.get(key, default)

    def inner(self, key: str) -> "Keys":
        return Keys(f"{self.where}{key}.", self.get(key, {}))

    def error(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.where}{key} is {self.values.get(key)!r}, but must be {expected}.")


def read_config(files: Files, layer: int = 0) -> Family:
    """The model's family, with the values that config.json gives for that layer."""
    keys, name = _language_model(files, layer)
    if name in REFUSED:
        raise ValueError(
            f"{keys.where}model_type is {name!r}, which cannot be loaded: {REFUSED[name]}."
        )
    if name not in FAMILIES:
        raise keys.error("model_type", "a family of MoE models that docs/checkpoints.md lists")
    family = FAMILIES[name]
    changes = {field: _value(keys, family, field, layer) for field in family.keys}
    for key, options in family.choices.items():
        chosen = next(iter(options)) if keys.values.get(key) is None else keys.values[key]
        if not isinstance(chosen, str | bool) or chosen not in options:
            raise keys.error(key, f"one of {', '.join(map(str, options))}")
        changes |= options[chosen]
    changes["norms"] = {
        place: norm._replace(eps=_number(keys, norm.eps_key, norm.eps, least=LEAST_EPS))
        for place, norm in family.norms.items()
        if norm.only_if is None or keys.get(norm.only_if, False)
    }
    config = dataclasses.replace(family, **changes)
    if config.activation == "situ" and not config.gate_cap:
        raise keys.error(_key(keys, config, "gate_cap"), "a positive number for situ")
    _check_routing(keys, config)
    return config


def read_sizes(files: Files) -> tuple[Sizes, Family]:
    """The routed experts' sizes, even in a model that cannot be loaded, and its family's row."""
    keys, name = _language_model(files, 0)
    family = FAMILIES.get(name, _ANY_FAMILY)
    sizes = Sizes(*(_value(keys, family, field, 0) for field in Sizes._fields))
    latent = _value(keys, family, "latent", 0)
    return sizes._replace(hidden=latent or sizes.hidden), family


def family_name(files: Files) -> str:
    return _language_model(files, 0)[1]


def router_of(config: Family) -> Router:
    """Without its bias, which is a tensor."""
    fields = ("score", "renormalize", "groups", "top_groups", "group_score", "scale")
    return Router(config.top_k, **{field: getattr(config, field) for field in fields})


def activation_of(config: Family, *, shared: bool) -> Activation:
    if config.activation == "situ":
        return Activation("situ", gate_cap=config.gate_cap, up_cap=config.up_cap or None)
    return Activation(
        _ACTIVATIONS[config.activation],
        alpha=config.alpha,
        beta=config.beta,
        limit=(config.shared_limit if shared else config.limit) or None,
        clamp=config.clamp,
    )


def _language_model(files: Files, layer: int) -> tuple[Keys, str]:
    """Its keys, and the name that its family would have in the table."""
    keys = Keys(f"{files.path(CONFIG)}: ", files.json(CONFIG))
    name = keys.get("model_type", "")
    for nest in _NESTS:
        if keys.get(nest, {}):
            keys = keys.inner(nest)
            name = keys.get("model_type", name)
    values = {**keys.values, "model_type": name or None}
    layers = keys.inner("per_layer_config")
    for index in layers.values:
        if index.isdecimal() and index.lstrip("0") == str(layer).lstrip("0"):
            values |= layers.get(index, {})
    name = name.replace("-", "_").removesuffix("_text").removesuffix("_thinker")
    return Keys(keys.where, values), ALIASES.get(name, name)


def _key(keys: Keys, family: Family, field: str) -> str:
    """The one that sets a field, or failing that one that could."""
    names = family.keys[field]
    given = [name for name in names if name in keys.values]
    return next((name for name in given if keys.values[name] is not None), (given or names)[0])


def _value(keys: Keys, family: Family, field: str, layer: int) -> Any:
    default = getattr(family, field)
    if not family.keys.get(field):
        return default
    key = _key(keys, family, field)
    value = keys.values.get(key, default)
    if isinstance(value, list):
        if not 0 <= layer < len(value):
            raise keys.error(key, f"one value, or a list with one for layer {layer}")
        value = value[layer]
        keys = Keys(keys.where, {key: value})
    if value is None and field in _OFF:
        return _OFF[field]
    if field in _RANGES:
        least, most = _RANGES[field]
        if type(value) is not int or not least <= value <= most:
            raise keys.error(key, f"an integer from {least} to {most}")
        return value
    if field == "activation":
        return keys.choice(key, tuple(_ACTIVATIONS), default)
    return _number(keys, key, default) if isinstance(default, float) else keys.get(key, default)


def _number(keys: Keys, key: str, default: float, least: float = 0.0) -> float:
    value = keys.get(key, default)
    if not least <= value < _FP32_LIMIT:
        raise keys.error(key, f"a finite number of {least:g} or more")
    return float(value)


def _check_routing(keys: Keys, config: Family) -> None:
    def error(field: str, expected: str) -> ValueError:
        key = _key(keys, config, field)
        return Keys(keys.where, {key: getattr(config, field)}).error(key, expected)

    choices, most = config.experts + config.zero_experts, _RANGES["experts"][1]
    if choices > most:
        raise error("zero_experts", f"at most {most - config.experts}")
    if choices % config.groups:
        raise error("groups", f"a divisor of the {choices} experts")
    if config.top_groups > config.groups:
        raise error("top_groups", f"at most the {config.groups} groups")
    eligible = choices // config.groups * config.top_groups
    if config.top_k > eligible:
        raise error("top_k", f"at most the {eligible} experts that a token can choose from")
