"""What config.json says of a model's MoE blocks."""

from dataclasses import dataclass
from typing import Any, TypeVar

from octomoe.activation import Activation
from octomoe.checkpoint.files import CONFIG, Files
from octomoe.router import Router

T = TypeVar("T", int, float, bool, str, list[Any], dict[str, Any])

_DEEPSEEK = ("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe")
MODEL_TYPES = (*_DEEPSEEK, "deepseek_v4", "qwen3_moe", "mixtral", "llama4_text", "gpt_oss")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SCORES = {"sigmoid": "sigmoid", "softmax": "softmax", "sqrtsoftplus": "sqrt_softplus"}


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


@dataclass(frozen=True)
class Config:
    model_type: str
    experts: int
    hidden: int
    intermediate: int
    shared_intermediate: int  #: 0 with no shared expert.
    router: Router  #: Without its bias, which is a tensor.
    activation: Activation
    quantization: Keys

    @property
    def is_gpt_oss(self) -> bool:
        """Its gate and up are interleaved, and its experts and logits have biases."""
        return self.model_type == "gpt_oss"

    @property
    def is_llama4(self) -> bool:
        return self.model_type == "llama4_text"

    @property
    def has_selection_bias(self) -> bool:
        return self.model_type in (*_DEEPSEEK, "deepseek_v4")


def read_config(files: Files) -> Config:
    whole = Keys(f"{files.path(CONFIG)}: ", files.json(CONFIG))
    text = whole.inner("text_config") if whole.get("text_config", {}) else whole
    model_type = text.choice("model_type", MODEL_TYPES)
    experts = text.size("n_routed_experts", "num_experts", "num_local_experts")
    intermediate = text.size("moe_intermediate_size", "intermediate_size")
    shared = text.get(
        "n_shared_experts", int(model_type not in ("qwen3_moe", "mixtral", "gpt_oss"))
    )
    if text.get("mlp_bias", False):
        raise text.error("mlp_bias", "false")
    router = _router(text, model_type)
    if router.top_k > experts:
        raise text.error("num_experts_per_tok", f"at most the {experts} experts")
    quantization = (text if text.get("quantization_config", {}) else whole).inner(
        "quantization_config"
    )
    if quantization.values and "expert_dtype" in text.values:
        quantization.values.setdefault("expert_dtype", text.values["expert_dtype"])
    return Config(
        model_type,
        experts,
        text.size("hidden_size"),
        intermediate,
        shared * intermediate,
        router,
        _activation(text, model_type),
        quantization,
    )


def _router(keys: Keys, model_type: str) -> Router:
    top_k = keys.size("num_experts_per_tok")
    rule: dict[str, Any] = {}
    if model_type == "qwen3_moe":
        rule = {"renormalize": keys.get("norm_topk_prob", False)}
    elif model_type == "llama4_text":
        rule = {"score": "sigmoid", "renormalize": False}
    elif model_type == "deepseek_v4":
        rule = {
            "score": _SCORES[keys.choice("scoring_func", tuple(_SCORES), "sqrtsoftplus")],
            "scale": keys.get("routed_scaling_factor", 1.5),
        }
    elif model_type in _DEEPSEEK:
        groups, top_groups, scale = (1, 1, 1.0) if model_type == "glm4_moe" else (8, 4, 2.5)
        keys.choice("topk_method", ("noaux_tc",), "noaux_tc")
        rule = {
            "score": keys.choice("scoring_func", ("sigmoid",), "sigmoid"),
            "renormalize": keys.get("norm_topk_prob", True),
            "groups": keys.get("n_group", groups),
            "top_groups": keys.get("topk_group", top_groups),
            "scale": keys.get("routed_scaling_factor", scale),
        }
    try:
        return Router(top_k, **rule)
    except ValueError as error:
        raise ValueError(f"{keys.where}{error}") from None


def _activation(keys: Keys, model_type: str) -> Activation:
    if model_type == "gpt_oss":
        return Activation(
            "silu",
            alpha=keys.get("swiglu_alpha", 1.702),
            beta=1,
            limit=keys.get("swiglu_limit", 7.0),
        )
    kind = _ACTIVATIONS[keys.choice("hidden_act", tuple(_ACTIVATIONS), "silu")]
    return Activation(
        kind, limit=keys.get("swiglu_limit", 10.0) if model_type == "deepseek_v4" else None
    )
