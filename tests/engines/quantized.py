"""Small checkpoints that `octomoe quantize --format` wrote, for the engines' own loaders."""

import warnings

import torch
import transformers

import octomoe as om
from cases import row_errors
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.cli.quantize import recipe_of

_SIZES = {"vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 1, "num_experts_per_tok": 2}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "initializer_range": 0.04}
_WIDE = {"num_local_experts": 4, "intermediate_size": 256, "max_position_embeddings": 512}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
_FAMILIES = {
    "granitemoe": _WIDE,
    "mixtral": _WIDE,
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256, "head_dim": 64},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 256, "q_lora_rank": 256}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "moe_layer_freq": 1}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "max_position_embeddings": 512}
    | {"rope_parameters": _YARN | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}},
}
FORMATS = ("fp8", "int8", "int4", "int4+zeros", "mxfp4", "nvfp4")


def write(source, output, format):
    name, _, zeros = format.partition("+")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "transformers")
        recipe = recipe_of(name, None, bool(zeros))
        quantize_checkpoint(Files(source), output, torch.device("cpu"), recipe=recipe)
    return output


def write_model(family, format, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "source")
    return write(folder / "source", folder / "quantized", format)


def assert_block(model, folder, device):
    """The router's logits, any shared expert and the sum are each rounded to BF16 too."""
    layer = model.model.layers[0]
    block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    x = torch.randn(7, _SIZES["hidden_size"]).bfloat16()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        result = block(x.to(device, copy=True))
    assert row_errors(result, om.load(folder, 0)(x.float())).max() < 0.02
