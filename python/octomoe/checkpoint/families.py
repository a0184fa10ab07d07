"""The model families, by `model_type`. Each computes what its block in transformers does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from octomoe.checkpoint.family import Family, StoredNorm


def _like(
    base: Family, *sizes: int, keys: Mapping[str, str] | None = None, **changes: Any
) -> Family:
    """`sizes` are the experts, top_k, hidden and intermediate. `keys` are between spaces."""
    own = {name: tuple(text.split()) for name, text in (keys or {}).items()}
    changes |= zip(("experts", "top_k", "hidden", "intermediate"), sizes, strict=False)
    return dataclasses.replace(base, keys={**base.keys, **own}, **changes)


_EITHER = {"experts": "num_local_experts num_experts"}
_NORMALIZED = {"renormalize": "norm_topk_prob"}
_SCALED = {"scale": "routed_scaling_factor"}
_GROUPED = {"groups": "n_group", "top_groups": "topk_group"}
_CLAMPED = {"limit": "swiglu_limit", "shared_limit": "swiglu_limit"}
_ONLY_SILU: dict[str, Any] = {"hidden_act": {"silu": {}, "swish": {}}}

# A softmax over all experts.
_MIXTRAL = _like(
    Family(),
    keys={
        "experts": "num_experts num_local_experts",
        "top_k": "num_experts_per_tok",
        "hidden": "hidden_size",
        "intermediate": "intermediate_size",
        "activation": "hidden_act",
        "gate_cap": "activation_situ_beta",
        "up_cap": "activation_situ_linear_beta",
    },
)
_LOCAL = _like(_MIXTRAL, keys={"experts": "num_local_experts num_experts"})
_OLMOE = _like(_LOCAL, keys=_NORMALIZED, renormalize=False)
_NARROW = _like(_MIXTRAL, keys={"intermediate": "moe_intermediate_size"})
_QWEN3 = _like(_NARROW, keys=_NORMALIZED)
_WITH_SHARED = _like(_QWEN3, keys={"shared": "shared_expert_intermediate_size"}, shared=1)
_QWEN2 = _like(_WITH_SHARED, shared_gate_name="shared_expert_gate")
_GRANITE = _like(
    _LOCAL,
    *(8, 2, 4096, 11008),
    keys={"shared": "shared_intermediate_size"},
    shared=0,
    router_names=("router.layer",),
    routed_forms=(("input_linear.weight", "output_linear.weight"),),
    shared_forms=(("../shared_mlp.input_linear", "../shared_mlp.output_linear"),),
)
_GPT_OSS = _like(
    _MIXTRAL,
    keys={"activation": "", "alpha": "swiglu_alpha", "limit": "swiglu_limit"},
    alpha=1.702,
    beta=1.0,
    limit=7.0,
    biased=True,
    transposed=True,
)
# Gemma has no block. Only the experts' input goes through the layer's norm, so we take that in.
_GEMMA = _like(
    _NARROW,
    hidden=2304,
    keys={"top_k": "top_k_experts", "activation": "hidden_activation"},
    activation="gelu_pytorch_tanh",
    block_names=("",),
    router_names=("router.proj",),
    expert_scale_name="router.per_expert_scale",
    norms={
        "router": StoredNorm(("router.scale",), 1e-6, over_root_size=True),
        "input": StoredNorm(("pre_feedforward_layernorm_2.weight",), 1e-6),
    },
)
_ROUTED = _like(
    _NARROW,
    keys={"experts": "num_local_experts n_routed_experts num_experts", "shared": "n_shared_experts"}
    | _SCALED
    | _GROUPED,
    shared=1,
)
_DEEPSEEK_V2 = _like(
    _ROUTED,
    *(64, 0, 4096, 1407),
    keys={"experts": "num_experts n_routed_experts"},
    choices={"topk_method": {"greedy": {"groups": 1, "top_groups": 1}, "group_limited_greedy": {}}},
    renormalize=False,
    group_score="max",
)

# Sigmoids, with a bias for the selection.
_SIGMOID = _like(_NARROW, score="sigmoid", selection_bias=True)
_GLM = _like(
    _ROUTED,
    keys=_NORMALIZED,
    choices={"scoring_func": {"sigmoid": {}}},
    score="sigmoid",
    selection_bias=True,
)
_DEEPSEEK_V3 = _like(
    _GLM,
    *(256, 8, 7168, 2048),
    choices={**_GLM.choices, "topk_method": {"noaux_tc": {}}},
    groups=8,
    top_groups=4,
    scale=2.5,
)
_HY_V4 = _like(
    _GLM,
    keys={"limit": "swiglu_limit"},
    choices=_ONLY_SILU,
    scale=2.827,
    limit=10.0,
    # transformers' name for a gate of the attention, which it also gives this one when it saves.
    shared_forms=(
        tuple(f"shared_experts.{name}" for name in ("linear_gate", "up_proj", "down_proj")),
    ),
)
_INKLING2 = _like(
    _SIGMOID,
    keys={
        "experts": "n_routed_experts num_local_experts",
        "scale": "route_scale routed_scaling_factor",
        "activation": "",  # Its hidden_act is not the experts'.
        "gate_cap": "mlp_gate_softcap",
        "up_cap": "mlp_up_softcap",
    },
    choices={"scoring_func": {"sigmoid": {}}},
    scale=8.0,
    activation="situ",
    gate_cap=4.0,
    up_cap=25.0,
    routed_forms=(("experts.w13_weight", "experts.w2_weight"),),
    interleaved_names=("experts.w13_weight",),
)
_KIMI_LINEAR = _like(
    _GLM,
    keys={
        "experts": "num_experts num_local_experts",
        "top_k": "num_experts_per_token num_experts_per_tok",
        "renormalize": "moe_renormalize norm_topk_prob",
        "groups": "num_expert_group n_group",
        "shared": "num_shared_experts n_shared_experts",
    },
    choices={"moe_router_activation_func": {"sigmoid": {}}, "score_function": {"sigmoid": {}}},
)
_KOLIBRI = _like(
    _WITH_SHARED,
    *(384, 6, 2560, 512),
    keys=_EITHER,
    score="sigmoid",
    renormalize=False,
    selection_bias=True,
    select_by_logits=True,
    selection_bias_names=("../moe.router.expert_bias",),
)

FAMILIES: dict[str, Family] = {
    "afmoe": _like(
        _SIGMOID,
        *(64, 6, 2048, 1408),
        keys={"scale": "route_scale", "shared": "num_shared_experts"},
        shared=2,
        router_names=("router.gate",),
    ),
    "aria": _like(
        _MIXTRAL,
        *(8, 2, 4096, 4096),
        keys={
            "experts": "moe_num_experts",
            "top_k": "moe_topk",
            "shared": "moe_num_shared_experts",
        },
        choices=_ONLY_SILU,
        shared=2,
        transposed=True,
        routed_forms=(("experts.fc1.weight", "experts.fc2.weight"),),
    ),
    "axk1": _like(
        _DEEPSEEK_V3,
        experts=192,
        choices=_GLM.choices,
        norms={
            "output": StoredNorm(
                ("post_mlp_layernorm.weight", "../post_mlp_layernorm.weight"), 1e-6
            )
        },
    ),
    "axk2": _like(_GLM, 128, 8, 2048, 512, scale=2.5),
    "bailing_hybrid": _like(
        _KIMI_LINEAR,
        *(512, 8, 2560, 768),
        keys={
            "limit": "swiglu_limits expert_swiglu_limit_list",
            "shared_limit": "swiglu_limits_shared share_expert_swiglu_limit_list",
        },
        groups=8,
        top_groups=4,
        scale=2.5,
        clamp="output",
        selection_bias_names=("gate.expert_bias",),
    ),
    "beam": _like(
        _SIGMOID,
        *(256, 8, 5120, 2560),
        keys=_NORMALIZED | _SCALED | _GROUPED,
        groups=8,
        top_groups=4,
        scale=2.5,
    ),
    "cohere2_moe": _like(
        _MIXTRAL,
        *(8, 2, 8192, 22528),
        keys=_NORMALIZED | {"shared": "num_shared_experts"},
        choices={
            "expert_selection_fn": {
                "softmax": {"renormalize": True},
                "sigmoid": {"score": "sigmoid"},
            },
            "shared_expert_combination_strategy": {"average": {"shared_averaged": True}, "sum": {}},
        },
        shared=0,
    ),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _like(
        _DEEPSEEK_V3, keys={"experts": "num_local_experts num_experts n_routed_experts"}
    ),
    "deepseek_v4": _like(
        _ROUTED,
        *(256, 6, 4096, 2048),
        keys=_CLAMPED
        | {"groups": "", "top_groups": ""}
        | {"intermediate": "moe_intermediate_size intermediate_size"},
        choices={
            "scoring_func": {
                "sqrtsoftplus": {"score": "sqrt_softplus"},
                "sigmoid": {"score": "sigmoid"},
                "softmax": {},
            }
        },
        selection_bias=True,
        scale=1.5,
        limit=10.0,
        shared_limit=10.0,
    ),
    "diffusion_gemma": _GEMMA,
    "dots1": _like(_GLM, 0, 0, 4608, 1408, renormalize=False, shared=0),
    "dots3_note": _like(_GLM, 256, 8, 5120, 1536),
    "ergo": _like(
        _SIGMOID,
        *(256, 8, 8192, 4096),
        keys={
            "activation": "",
            "scale": "moe_routed_scaling_factor",
            "shared": "shared_intermediate_size",
        },
        scale=8**0.5,
        activation="relu2",
        gated=False,
        transposed=True,
        shared=1,
        router_names=("gate.linear", "gate_kernel"),
        selection_bias_names=("router_bias",),
        routed_forms=(("up_proj", "down_proj"),),
        shared_forms=(("shared_up_proj", "shared_down_proj"),),
        norms={
            "expert": StoredNorm(
                ("experts.post_expert_norm.weight", "expert_output_norm.scale"), 1e-12
            ),
            "shared": StoredNorm(
                ("shared_experts.norm.weight", "shared_expert_output_norm.scale"), 1e-12
            ),
        },
    ),
    "ernie4_5_moe": _like(
        _NARROW,
        *(64, 6, 2560, 1536),
        keys={
            "experts": "num_experts moe_num_experts",
            "top_k": "num_experts_per_tok moe_k",
            "shared": "moe_num_shared_experts",
        },
        selection_bias=True,
        shared=2,
        selection_bias_names=(
            "moe_statics.e_score_correction_bias",
            "gate.moe_statics.e_score_correction_bias",
        ),
    ),
    "exaone_moe": _like(
        _GLM,
        *(64, 8, 4096, 1024),
        keys={"experts": "num_experts", "shared": "num_shared_experts"},
        scale=2.5,
    ),
    "flex_olmo": _like(_OLMOE, 7, 5, 4096, 11008),
    "flint": _like(_WITH_SHARED, 256, 6, 2048, 512, score="sigmoid"),
    "gemma4": _GEMMA,
    "glm4_moe": _like(_GLM, 128, 8, 4096, 1408, choices=_DEEPSEEK_V3.choices),
    "glm4_moe_lite": _like(_GLM, 64, 4, 2048, 1536, scale=1.8),
    "glm4v_moe": _like(_GLM, 128, 8, 4096, 1408),
    "glm5_next": _like(
        _GLM,
        *(288, 8, 4096, 2048),
        keys=_CLAMPED,
        choices=_ONLY_SILU,
        scale=2.5,
        limit=10.0,
        shared_limit=10.0,
    ),
    "glm_moe_dsa": _like(
        _GLM,
        *(256, 8, 6144, 2048),
        keys={"experts": "num_local_experts num_experts n_routed_experts"},
        scale=2.5,
    ),
    "gpt_oss": _like(_GPT_OSS, 128, 4, 2880, 2880, interleaved=True),
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": _like(_GRANITE, shared=1),
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_moe": _like(
        _LOCAL,
        *(1, 1, 4096, 11008),
        keys={"top_k": "num_experts_per_tok moe_topk"},
        shared=1,
        router_names=("gate.wg",),
    ),
    "hy_v3": _like(
        _SIGMOID,
        *(192, 8, 4096, 1536),
        keys=_EITHER | {"scale": "router_scaling_factor", "shared": "num_shared_experts"},
        scale=2.826,
        shared=1,
        router_names=("router.gate",),
    ),
    "hy_v4": _like(_HY_V4, 256, 8, 2816, 768),
    "hy_v4_vl": _like(_HY_V4, 256, 8, 6144, 2048),
    "inkling2": _like(_INKLING2, 384, 8, 4608, 2304),
    "inkling2_loop": _like(_INKLING2, 128, 8, 2304, 1152),
    "jamba": _like(_LOCAL, 16, 2, 4096, 14336, renormalize=False),
    "jetmoe": _like(
        _GRANITE,
        *(8, 2, 2048, 5632),
        keys={"activation": "activation_function", "shared": ""},
        shared=None,
        output_bias_name="bias",
    ),
    # The latent projections and their norm are Kimi K3's.
    "kimi_linear": _like(
        _KIMI_LINEAR,
        *(256, 8, 2304, 1024),
        keys={"latent": "routed_expert_hidden_size"},
        scale=2.446,
        latent_names=("routed_expert_down_proj", "routed_expert_up_proj"),
        norms={
            "sum": StoredNorm(("routed_expert_norm.weight",), 1e-5, only_if="latent_moe_use_norm")
        },
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": _KOLIBRI,
    "laguna": _like(
        _SIGMOID,
        *(256, 8, 2048, 512),
        keys={
            "scale": "moe_routed_scaling_factor",
            "logit_cap": "moe_router_logit_softcapping",
            "shared": "shared_expert_intermediate_size",
        },
        choices={"moe_apply_router_weight_on_input": {False: {}}},
        shared=1,
        selection_bias_names=("experts.e_score_correction_bias",),
    ),
    "lara_mini": _like(_WITH_SHARED, 128, 4, 1024, 512),
    "lfm2_moe": _like(
        _SIGMOID,
        *(32, 4, 2048, 1792),
        keys=_NORMALIZED | _SCALED | {"activation": "", "selection_bias": "use_expert_bias"},
    ),
    "llama4": _like(
        _LOCAL,
        *(16, 1, 5120, 8192),
        score="sigmoid",
        renormalize=False,
        weight_on="input",
        transposed=True,
        shared=1,
    ),
    "longcat_flash": _like(
        _ROUTED,
        *(512, 12, 6144, 2048),
        keys={
            "top_k": "num_experts_per_tok moe_topk",
            "intermediate": "moe_intermediate_size expert_ffn_hidden_size",
            "zero_experts": "zero_expert_num",
        }
        | dict.fromkeys(("groups", "top_groups", "shared"), ""),
        renormalize=False,
        scale=6.0,
        selection_bias=True,
        zero_experts=256,
        shared=None,
        router_names=("router.classifier",),
        selection_bias_names=("router.e_score_correction_bias",),
    ),
    "mellum": _like(_QWEN3, 64, 8, 2304, 896, keys=_EITHER),
    "mimo_v2_flash": _like(_GLM, 256, 8, 4096, 2048, keys={"shared": ""}, shared=0),
    "minicpm5_moe": _like(_GLM, 160, 16, 2048, 512, scale=3.66),
    "minimax": _like(_MIXTRAL, 8, 2, 4096, 14336),
    "minimax_m2": _like(_MIXTRAL, 256, 8, 3072, 1536, score="sigmoid", selection_bias=True),
    "minimax_m3_vl": _like(
        _GPT_OSS,
        *(128, 4, 6144, 3072),
        keys=_SCALED | _CLAMPED | {"shared": "shared_intermediate_size"},
        score="sigmoid",
        selection_bias=True,
        scale=2.0,
        biased=False,
        transposed=False,
        shared=1,
        shared_limit=7.0,
    ),
    "mistral4": _like(_ROUTED, 128, 4, 4096, 2048, keys=_NORMALIZED),
    "mistral_large4": _like(
        _ROUTED,
        *(128, 4, 6144, 6144),
        keys={"experts": "num_local_experts num_experts n_routed_experts"},
        block_names=("",),
    ),
    "mixtral": _like(_MIXTRAL, 8, 2, 4096, 14336),
    "muse_spark": _like(
        _SIGMOID,
        *(256, 8, 8192, 4096),
        keys=_EITHER | _SCALED | {"logit_scale": "output_multiplier", "latent": "moe_hidden_size"},
        logit_scale=0.1767766952966369,
        latent=4096,
        latent_names=("pre_expert_proj", "post_expert_proj"),
        norms={
            "input": StoredNorm(("pre_expert_norm.weight",), 1e-5, gain_offset=1),
            "expert": StoredNorm(
                ("experts.post_expert_norm.weight",), 1e-8, "post_norm_eps", "input", 1
            ),
        },
    ),
    "nemotron_h": _like(
        _GLM,
        *(8, 2, 4096, 7688),
        keys={"activation": "mlp_hidden_act", "latent": "moe_latent_size"},
        activation="relu2",
        gated=False,
        block_names=("mixer",),
        latent_names=("fc1_latent_proj", "fc2_latent_proj"),
    ),
    "olmoe": _like(_OLMOE, 64, 8, 2048, 2048),
    "openai_privacy_filter": _like(_GPT_OSS, 128, 4, 640, 640),
    "qwen2_moe": _like(_QWEN2, 60, 4, 2048, 1408, renormalize=False),
    "qwen3_5_moe": _like(_QWEN2, 256, 8, 2048, 512, keys={"renormalize": ""}),
    "qwen3_moe": _like(
        _QWEN3,
        *(128, 8, 2048, 768),
        keys=_EITHER | {"intermediate": "moe_intermediate_size intermediate_size"},
        renormalize=False,
    ),
    "qwen3_next": _like(_QWEN2, 512, 10, 2048, 512),
    "qwen3_omni_moe": _like(_QWEN3, 128, 8, 2048, 768),
    # Published transposed, and saved by transformers the usual way round.
    "qwen3_vl_moe": _like(_NARROW, 60, 4, 2048, 1408, keys=_EITHER, transposed=None),
    "qwen4_exp": _like(_QWEN2, 512, 10, 2048, 512),
    "qwen4_moe": _like(_QWEN2, 512, 10, 2048, 512),
    "solar_open": _like(_GLM, 128, 8, 4096, 1280),
    "step3p7": _like(
        _SIGMOID,
        *(288, 8, 4096, 1280),
        keys={
            "experts": "moe_num_experts n_routed_experts num_local_experts num_experts",
            "top_k": "moe_top_k num_experts_per_tok",
            "activation": "",
            "scale": "moe_router_scaling_factor",
            "limit": "swiglu_limits",
            "shared_limit": "swiglu_limits_shared",
            "shared": "share_expert_dims share_expert_dim",
        },
        clamp="output",
        shared=1,
        block_names=("moe",),
        selection_bias_names=("router_bias",),
        routed_forms=(("gate_proj.weight", "up_proj.weight", "down_proj.weight"),),
        shared_forms=(tuple(f"../share_expert.{name}_proj" for name in ("gate", "up", "down")),),
    ),
    "unlimited_ocr": _like(_DEEPSEEK_V2, 64, 6, 1280, 896),
}

#: Other values of `model_type`. A family's name with `_text` or `_thinker` after it is one too.
ALIASES = {
    "inkling_mm_model": "inkling",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "minimax_m3": "minimax_m3_vl",
    "step3p5": "step3p7",
}

#: The architectures of transformers that cannot be loaded, and what is lacking.
REFUSED = {
    "dbrx": "there is no reader for experts that are concatenated in one matrix",
    "doge": "there is no kernel for experts of one row each, chosen by product keys",
    "ernie4_5_vl_moe": "a Layer has one set of experts, not one for text and one for images",
    "inkling": "a Router cannot normalise the shared experts' weights together with the others",
    "nllb_moe": "there is no kernel for ReLU, and a Router has no capacity for each expert",
    "phimoe": "a Router has no SparseMixer rule",
    "switch_transformers": "there is no kernel for ReLU, and a Router has no capacity for each "
    "expert",
    "vitpose_backbone": "there is no kernel for experts of one matrix, chosen by the data set",
    "zaya": "a Layer's router is one matrix, not a network with a state from the layer before",
}
