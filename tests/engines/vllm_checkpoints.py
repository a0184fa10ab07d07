"""Small checkpoints in the formats of the models that people serve."""

import json
import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from cases import random_weight
from models import edit_config, edit_tensors, make_model, save_as_mxfp4
from stored import ALL_KINDS
from vllm_generate import VOCABULARY

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_GRANITE_LAYERS = 2


def _model(family, **changes):
    """Its embeddings are large enough to keep tokens apart, so that all experts get some."""
    torch.manual_seed(0)
    model = make_model(family, vocab_size=VOCABULARY, **changes)
    model.get_input_embeddings().weight.normal_()
    return model.bfloat16()


def _save(model, folder, kind, list_of_plain):
    """With routed experts of that kind. The others are named in the config's `list_of_plain`."""
    kind, plain = ALL_KINDS[kind], []

    def change(tensors):
        for name in [name for name in tensors if name.endswith(".weight")]:
            module = name.removesuffix(".weight")
            if ".experts." in name:
                weight = random_weight(1, *tensors.pop(name).shape, "cpu", **kind.options)
                tensors |= {f"{module}.{part}": tensor for part, tensor in kind.store(weight, 0)}
            else:
                plain.append(module)

    model.save_pretrained(folder)
    edit_tensors(folder, change)
    edit_config(folder, quantization_config=kind.config | {list_of_plain: plain})


def qwen3_fp8(folder):
    _save(_model("qwen3_moe"), folder, "fp8 block", "ignored_layers")


def gpt_oss_mxfp4(folder):
    """With few experts, since its router's bias leaves some of them with few tokens."""
    save_as_mxfp4(_model("gpt_oss", num_attention_heads=8, num_local_experts=4), folder)


def deepseek_int4(folder):
    """With a shared expert, groups of experts and a routed scale."""
    model = _model("deepseek_v3", kv_lora_rank=512, num_attention_heads=16, num_key_value_heads=16)
    _save(model, folder, "compressed int4", "ignore")
    edit_config(folder, topk_method="noaux_tc", scoring_func="sigmoid")


def granite(folder):
    """The published model's first layers and words. `OCTOMOE_TEST_GRANITE` names a local copy."""
    try:
        source = os.environ.get("OCTOMOE_TEST_GRANITE") or huggingface_hub.snapshot_download(
            GRANITE, allow_patterns=["config.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{GRANITE} cannot be downloaded: {error}")
    tensors = {}
    for path in Path(source).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                if ".layers." not in name or int(name.split(".")[2]) < _GRANITE_LAYERS:
                    tensors[name] = file.get_tensor(name)
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:VOCABULARY].clone()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads(Path(source, "config.json").read_bytes())
    config |= {"num_hidden_layers": _GRANITE_LAYERS, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))


def spoil_one_expert(folder):
    """Gives expert 0 of the first sparse layer the down projection of expert 1."""

    def change(tensors):
        down = [name for name in tensors if "experts." in name.split("shared_")[0]]
        down = [name for name in down if "down_proj" in name] or [
            name for name in tensors if "output_linear" in name
        ]
        layer = min(name.split(".")[2] for name in down)
        for name in (name for name in down if name.split(".")[2] == layer):
            if ".experts.0." in name:
                tensors[name] = tensors[name.replace(".experts.0.", ".experts.1.")].clone()
            elif not name.partition(".experts.")[2][:1].isdigit():
                tensors[name][0] = tensors[name][1]

    edit_tensors(folder, change)
