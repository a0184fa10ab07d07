"""Small models with random weights: transformers' own, and checkpoints with quantised experts."""

import json

import safetensors.torch
import torch
import transformers

import octomoe as om
from stored import ALL_KINDS

_SIZES = {"vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 2, "num_experts_per_tok": 2}
_SIZES |= {"num_attention_heads": 8, "max_position_embeddings": 512, "initializer_range": 0.04}


def _qwen3():
    sizes = {"num_experts": 8, "moe_intermediate_size": 256, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**_SIZES, **sizes, head_dim=64, norm_topk_prob=True)
    dense = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(2) for p in "qkvo"]
    return config, "fp8 block", {"modules_to_not_convert": dense}


def _gpt_oss():
    sizes = {"num_local_experts": 8, "intermediate_size": 192, "num_key_value_heads": 2}
    sizes |= {"hidden_size": 576, "swiglu_limit": 7.0, "max_position_embeddings": 131072}
    return transformers.GptOssConfig(**_SIZES | sizes), "mxfp4", {}


def _deepseek():
    """Like Kimi, it has INT4 routed experts, and a shared one in BF16."""
    sizes = {"n_routed_experts": 16, "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1}
    sizes |= {"first_k_dense_replace": 0, "num_key_value_heads": 16, "num_attention_heads": 16}
    rule = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    rope |= {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    config = transformers.DeepseekV3Config(
        **_SIZES | sizes | rule, q_lora_rank=256, rope_parameters=rope
    )
    ignored = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    return config, "compressed int4", {"ignore": ignored}


MODELS = {"qwen3": _qwen3, "gpt-oss": _gpt_oss, "deepseek": _deepseek}
_QUANTIZED = {
    "fp8 block": {},
    "mxfp4": {"format": "mxfp4"},
    "compressed int4": {"format": "int4", "block": (1, 32), "scale_dtype": torch.bfloat16},
}


def _stored_experts(kind, experts):
    """Also rounds the module's weights to what is stored."""
    if kind == "mxfp4":
        for name in ("gate_up_proj", "down_proj"):
            values, bias = getattr(experts, name).mT, getattr(experts, f"{name}_bias")
            weight = om.quantize(values.contiguous(), "mxfp4")
            values.copy_(weight.dequantize())
            yield f"{name}_blocks", weight.data.unflatten(-1, (-1, 16))
            yield f"{name}_scales", weight.scale
            yield f"{name}_bias", bias.copy_(torch.randn_like(bias).bfloat16() / 4).bfloat16()
        return
    matrices = (*experts.gate_up_proj.chunk(2, 1), experts.down_proj)
    for projection, values in zip(("gate_proj", "up_proj", "down_proj"), matrices, strict=True):
        weight = om.quantize(values.contiguous(), **_QUANTIZED[kind])
        values.copy_(weight.dequantize())
        for expert in range(len(values)):
            for name, tensor in ALL_KINDS[kind].store(weight, expert):
                yield f"{expert}.{projection}.{name}", tensor


@torch.no_grad()
def write_model(name, folder, *, negated_expert=None):
    """Gives transformers' model, in FP32 on the CPU, with the values that the checkpoint holds."""
    torch.manual_seed(0)
    config, kind, more = MODELS[name]()
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().float().eval()
    state = {k: v.bfloat16() for k, v in model.state_dict().items() if ".experts." not in k}
    for index, layer in enumerate(model.model.layers):
        if negated_expert is not None:
            layer.mlp.experts.down_proj[negated_expert].neg_()
        for last, tensor in _stored_experts(kind, layer.mlp.experts):
            state[f"model.layers.{index}.mlp.experts.{last}"] = tensor.contiguous().clone()
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(state, folder / "model.safetensors")
    described = {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    described["quantization_config"] = ALL_KINDS[kind].config | more
    (folder / "config.json").write_text(json.dumps(config.to_dict() | described))
    return model
