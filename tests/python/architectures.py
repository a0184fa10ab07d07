"""Every MoE architecture of the installed transformers, as a small model with real MoE blocks.

Nothing here reads octomoe's table. The rest of each model stays on the meta device, unsaved.
"""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers

HIDDEN, LATENT, EXPERTS, VOCABULARY, LAYERS = 96, 40, 12, 50, 4

ARCHITECTURES = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if re.search(rb"\nclass \w+(Experts|MoE|NaiveMoe)\(nn\.Module", path.read_bytes())
)


def _all(value, keys):
    return dict.fromkeys(keys.split(), value)


#: For whichever of these keys a configuration has. No value is a family's default.
_VALUES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_layers": LAYERS,
    **_all(2, "num_attention_heads num_key_value_heads"),
    **_all(0, "pad_token_id first_k_dense_replace"),
    **_all(EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_all(3, "num_experts_per_tok moe_topk moe_k top_k_experts"),
    "intermediate_size": 80,
    **_all(64, "moe_intermediate_size expert_ffn_hidden_size"),
    **_all(3, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    **_all(72, "shared_intermediate_size shared_expert_intermediate_size share_expert_dim"),
    **_all(56, "moe_shared_expert_intermediate_size shared_experts_intermediate_size"),
    **_all(LATENT, "moe_latent_size moe_hidden_size"),
    **_all(1.3, "routed_scaling_factor route_scale router_scaling_factor"),
    **_all(1.3, "moe_routed_scaling_factor moe_router_scaling_factor"),
    **_all("gelu", "hidden_act hidden_activation mlp_hidden_act activation_function"),
    **_all(True, "mlp_bias use_bias enable_moe_block"),
    **_all([0.5, 0, 0.7, 0.9], "swiglu_limits expert_swiglu_limit_list"),
    **_all([0, 1.2, 1.1, 0.6], "swiglu_limits_shared share_expert_swiglu_limit_list"),
    "n_group": 3,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "zero_expert_num": 4,
    "swiglu_limit": 0.8,
    "swiglu_alpha": 1.2,
    "mlp_gate_softcap": 0.9,
    "mlp_up_softcap": 1.4,
    "rms_norm_eps": 0.03,
    "post_norm_eps": 0.02,
    "output_multiplier": 0.6,
    "moe_router_logit_softcapping": 1.5,
    "expert_selection_fn": "sigmoid",
    "scoring_func": "sigmoid",
}
#: What the rest of a model needs in order to be built that small.
_OWN = {
    **_all({"hidden_act": "silu"}, "aria glm5_next hy_v4 hy_v4_vl qwen4_moe"),
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1)},
    "granitemoehybrid": {"mamba_n_heads": 4},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv"] * LAYERS},
    "qwen4_exp": {"hidden_act": "silu", "layer_types": ["linear_attention"] * LAYERS},
}
_OWN_OUTSIDE = {
    "diffusion_gemma": {"vision_config": {}},
    "dots3_note": _all({"adapter_out_dim": HIDDEN}, "vision_config audio_config"),
    **_all({"vision_config": {"text_hidden_size": HIDDEN}}, "inkling2 inkling2_loop"),
    "muse_spark": _all({"out_hidden_size": HIDDEN}, "vision_config audio_config"),
}


def _module(architecture, kind):
    return importlib.import_module(f"transformers.models.{architecture}.{kind}_{architecture}")


def model_class(architecture):
    """The one that a published checkpoint of the whole model names."""
    module = _module(architecture, "modeling")
    endings = ("ForConditionalGeneration", "ForBlockDiffusion", "ForCausalLM", "Model")
    classes = [getattr(module, name) for name in module.__all__ if "PreTrained" not in name]
    return min(
        (kind for kind in classes if kind.__name__.endswith(endings)),
        key=lambda kind: ([*map(kind.__name__.endswith, endings)].index(True), len(kind.__name__)),
    )


def language_config(config):
    for nest in ("thinker_config", "text_config"):
        config = getattr(config, nest, None) or config
    return config


def make_config(architecture, **changes):
    kind = model_class(architecture).config_class
    default = kind()
    text = language_config(default)
    fields = {field.name for field in dataclasses.fields(text)}
    values = {key: value for key, value in _VALUES.items() if key in fields}
    if "norm_topk_prob" in fields:
        values["norm_topk_prob"] = not text.norm_topk_prob
    values |= _OWN.get(architecture, {}) | changes
    if text is default:
        return kind(**values)
    values = {"text_config": values | {"model_type": text.model_type}}
    if hasattr(default, "thinker_config"):
        values = {"thinker_config": values, "enable_audio_output": False}
    return kind(**values, **copy.deepcopy(_OWN_OUTSIDE.get(architecture, {})))


def _moe_modules(layer):
    """A decoder layer's MoE block, by name, and whatever of it lies beside the block."""
    children = dict(layer.named_children())
    if "experts" in children:
        names = ["router", "experts", "pre_feedforward_layernorm_2"]
    else:
        names = [name for name, child in children.items() if _is_block(child)]
        names += ["shared_mlp"] if names and "shared_mlp" in children else []
    return {name: children[name] for name in names}


def _is_block(module):
    return hasattr(module, "router") or (hasattr(module, "experts") and hasattr(module, "gate"))


def _fill(name, tensor):
    if name.endswith("tid2eid"):
        tensor.copy_(torch.rand(VOCABULARY, EXPERTS).topk(tensor.shape[1]).indices)
    elif re.search("correction_bias|expert_bias", name):
        tensor.normal_(std=0.1)
    elif re.search("norm|scale", name):
        tensor.uniform_(0.5, 1.5)
    else:
        tensor.normal_(std=0.3 if "bias" in name else HIDDEN**-0.5)


def blocks_of(model):
    """The MoE modules of each of the language model's layers."""
    layers = {}
    for path, layer in model.named_modules():
        index = re.fullmatch(r"(?!.*(vis|audio|encoder|mtp)).*layers\.(\d+)", path)
        if index and (modules := _moe_modules(layer)):
            layers[int(index[2])] = modules
    return layers


class Model:
    def __init__(self, architecture, **changes):
        config = make_config(architecture, **changes)
        with torch.device("meta"):
            self.model = model_class(architecture)._from_config(
                config, experts_implementation="eager"
            )
        self.model.eval().requires_grad_(False)
        self.layers, self._tensors = blocks_of(self.model), {}
        paths = {module: path for path, module in self.model.named_modules()}
        for modules in self.layers.values():
            for name, module in modules.items():
                for key, tensor in module.to_empty(device="cpu").float().state_dict().items():
                    _fill(f"{name}.{key}", tensor)
                    self._tensors[f"{paths[module]}.{key}"] = tensor

    def save(self, folder, **options):
        self.model.save_pretrained(folder, state_dict=dict(self._tensors), **options)

    def result(self, index, x, input_ids):
        modules = self.layers[index]
        if "experts" in modules:
            rows = x.flatten(0, -2)
            _, weights, ids = modules["router"](rows)
            normalised = modules["pre_feedforward_layernorm_2"](rows)
            return modules["experts"](normalised, ids, weights).view_as(x)
        results = (
            module(x, input_ids) if getattr(module, "is_hash", False) else module(x)
            for module in modules.values()
        )
        return sum((one[0] if isinstance(one, tuple) else one).view_as(x) for one in results)
