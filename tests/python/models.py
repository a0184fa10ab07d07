"""Small transformers models of each family, and their checkpoints."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INTERMEDIATE, EXPERTS, VOCABULARY = 256, 128, 8, 96
#: The promise for FP32 is 1e-5 against FP64, and transformers' own FP32 has as much error again.
FP32_ERROR = 2e-5

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_WIDE = {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE}
_NARROW = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
_DEEPSEEK = {**_NARROW, "intermediate_size": 64, "first_k_dense_replace": 1}
FAMILIES = {
    "mixtral": _WIDE,
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE},
    "deepseek_v3": {
        **_DEEPSEEK,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "deepseek_v4": {
        **_NARROW,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "mlp_layer_types": ["hash_moe", "moe"],
        "swiglu_limit": 1.0,
    },
    "glm4_moe": {**_DEEPSEEK, "routed_scaling_factor": 1.5},
    "llama4_text": {**_WIDE, "intermediate_size_mlp": 64, "num_experts_per_tok": 1},
    "gpt_oss": _WIDE,
}


def make_model(family, **changes):
    """In FP32, with experts that matter: unit variance, and no bias left at zero."""
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).topk(2).indices)
        elif name.endswith("gate_up_proj_bias"):
            tensor.normal_(std=4)  # Which reaches gpt-oss's limit of 7.
        elif ".mlp." in name or ".feed_forward." in name:
            tensor.normal_(std=0.3 if "bias" in name else HIDDEN**-0.5)
    return model.eval().requires_grad_(False)


def block_result(model, index, x, input_ids=None):
    layer = model.model.layers[index]
    block = layer.feed_forward if hasattr(layer, "feed_forward") else layer.mlp
    result = block(x, input_ids) if model.config.model_type == "deepseek_v4" else block(x)
    return (result[0] if isinstance(result, tuple) else result).view_as(x)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    """change(tensors) alters those of a checkpoint with one file."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"}
    )


def save_as_mxfp4(model, folder):
    """A gpt-oss checkpoint with random codes."""

    def change(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
            experts, cols, rows = tensors.pop(name).shape
            grid = (experts, rows, cols // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(120, 123, grid, dtype=torch.uint8)

    model.save_pretrained(folder)
    edit_tensors(folder, change)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})


def dequantized(folder, config_class):
    """As transformers expands a quantised checkpoint."""
    return (
        transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            quantization_config=config_class(dequantize=True),
            experts_implementation="eager",
        )
        .float()
        .requires_grad_(False)
    )


def error_of(result, expected):
    """The worst token's."""
    result, expected = result.cpu().double(), expected.cpu().double()
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
