"""vLLM generating from small models, whose experts all run on octomoe."""

import json
import os
import subprocess
import sys

import pytest
import torch

import octomoe as om
import vllm_generate
from models import edit_config, edit_tensors, make_model
from vllm_setup import DEVICE, needs_its_kernels

pytestmark = needs_its_kernels


def checkpoint(folder, family, fp8=False, **changes):
    """Saves a model, and returns it in FP32 with the values that were saved."""
    torch.manual_seed(0)
    model = make_model(family, **changes)
    model.lm_head.weight.mul_(8)  # Far from uniform, so that a wrong layer shows.
    model.bfloat16().save_pretrained(folder)
    model.float()
    if not fp8:
        return model

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            weight = om.quantize(tensors[name][None])
            tensors |= {name: weight.data[0], f"{name}_scale_inv": weight.scale[0]}

    edit_tensors(folder, quantize)
    linear = [
        name.removesuffix(".weight") for name in model.state_dict() if ".experts." not in name
    ]
    scheme = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit_config(folder, quantization_config=scheme | {"ignored_layers": linear})
    for name, tensor in model.named_parameters():
        if ".experts." in name:
            tensor.copy_(om.quantize(tensor).dequantize())
    return model


def generate(folder, switch="1", **options):
    result = folder / "result.json"
    command = [sys.executable, vllm_generate.__file__, folder, result, json.dumps(options)]
    environment = os.environ | {"OCTOMOE_VLLM": switch, "VLLM_CACHE_ROOT": str(folder / "cache")}
    with (folder / "log.txt").open("w") as file:
        run = subprocess.run(command, env=environment, stdout=file, stderr=file, timeout=1800)
    log = (folder / "log.txt").read_text()
    assert run.returncode == 0, log
    return json.loads(result.read_text()), log


def assert_follows(model, chosen):
    """transformers gives each token the same log-probability, and none a much better one.

    The logits' deviation is 2.6, and BF16 leaves about 1% of that. Quantised activations leave 5%.
    """
    tolerance = 0.1 if DEVICE == "cpu" else 0.5
    tokens, theirs = map(torch.tensor, zip(*chosen, strict=True))
    text = torch.cat([torch.tensor(vllm_generate.PROMPT), tokens[:-1]])
    expected = model(text[None]).logits[0, -len(tokens) :].log_softmax(1)
    own = expected.gather(1, tokens[:, None])[:, 0]
    assert (theirs - own).abs().max() < tolerance
    assert (expected.amax(1) - own).max() < 2 * tolerance


def test_it_is_inert_until_switched_on(tmp_path):
    model = checkpoint(tmp_path, "qwen3_moe")
    for switch, taken in (("", 0), ("1", 2)):  # Compiled, and with one cache for both.
        chosen, log = generate(tmp_path, switch)
        assert log.count("octomoe takes") == taken
        assert "octomoe leaves" not in log
        assert_follows(model, chosen)


def test_groups_a_shared_expert_and_a_routed_scale(tmp_path):
    model = checkpoint(
        tmp_path,
        "glm4_moe",
        fp8=True,
        head_dim=128,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    )
    chosen, log = generate(tmp_path, enforce_eager=True)
    assert (
        "octomoe takes model.layers.1.mlp.experts: fp8 weights with a scale for each block" in log
    )
    assert_follows(model, chosen)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs two GPUs, or none")
@pytest.mark.parametrize("by_expert", [False, True])
def test_two_ranks(tmp_path, by_expert):
    """By tensor, they meet in the middle of a scale block."""
    model = checkpoint(tmp_path, "qwen3_moe", fp8=True, moe_intermediate_size=384)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    chosen, log = generate(tmp_path, enforce_eager=True, **options)
    assert "octomoe takes" in log
    assert_follows(model, chosen)
