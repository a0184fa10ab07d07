"""Checkpoints whose configuration and tensors disagree, or are odd."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import octomoe as om
from models import FP32_ERROR, error_of

EXPERTS, HIDDEN, INTERMEDIATE = 4, 48, 32
BLOCK = "model.layers.0.mlp"
SIZES = {
    "gate": (INTERMEDIATE, HIDDEN),
    "up": (INTERMEDIATE, HIDDEN),
    "down": (HIDDEN, INTERMEDIATE),
}


def mlp(module):
    return {f"{module}.{name}_proj.weight": torch.randn(size) / 6 for name, size in SIZES.items()}


def write(folder, model_type="qwen3_moe", tensors=None, **changes):
    """The same router and routed experts each time. A tensor that is None is left out."""
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(1)
        own = {f"{BLOCK}.gate.weight": torch.randn(EXPERTS, HIDDEN) / 6}
        for expert in range(EXPERTS):
            own |= mlp(f"{BLOCK}.experts.{expert}")
    if model_type in ("glm4_moe", "deepseek_v4", "mimo_v2_flash"):
        own[f"{BLOCK}.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
    own = {name: tensor for name, tensor in (own | (tensors or {})).items() if tensor is not None}
    save_file(own, folder / "model.safetensors")
    config = {
        "model_type": model_type,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "gate.bias",
        "gate.e_score_correction_bias",
        "shared_expert.up_proj.weight",
        "shared_expert_gate.weight",
        f"experts.{EXPERTS}.up_proj.weight",
        "experts.1.up_proj.lora_A.weight",
        "experts.1.norm.weight",
        "experts.down_proj_bias",
    ],
)
@pytest.mark.parametrize("part", [{}, {"experts": range(1, 3)}, {"gpu_bytes": 0}], ids=str)
def test_a_tensor_that_the_family_has_no_use_for_is_refused_by_name(tmp_path, name, part):
    write(tmp_path, tensors={f"{BLOCK}.{name}": torch.ones(EXPERTS)})
    with pytest.raises(ValueError, match=re.escape(f"{BLOCK}.{name}")):
        om.load(tmp_path, 0, **part)


@pytest.mark.parametrize("count", [None, 0, 1, 2])
@pytest.mark.parametrize("model_type", ["glm4_moe", "deepseek_v4", "mimo_v2_flash"])
def test_a_shared_expert_is_as_its_tensors_say(tmp_path, model_type, count):
    shared, x = mlp(f"{BLOCK}.shared_experts"), torch.randn(9, HIDDEN)
    without = om.load(write(tmp_path, model_type, n_shared_experts=None), 0)
    layer = om.load(write(tmp_path, model_type, shared, n_shared_experts=count), 0)
    gate, up, down = shared.values()
    expected = without(x) + (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    assert without.shared is None
    assert error_of(layer(x), expected) < FP32_ERROR


def test_a_shared_expert_that_is_announced_must_be_there(tmp_path):
    with pytest.raises(ValueError, match=f"has no tensor {BLOCK}.shared_experts.gate_proj.weight"):
        om.load(write(tmp_path, "glm4_moe", n_shared_experts=2), 0)


def test_gpt_oss_must_have_its_biases(tmp_path):
    sizes = {"intermediate_size": INTERMEDIATE}
    with pytest.raises(ValueError, match=f"has no tensor {BLOCK}.gate.bias"):
        om.load(write(tmp_path, "gpt_oss", **sizes), 0)
    write(tmp_path, "gpt_oss", {f"{BLOCK}.gate.bias": torch.ones(EXPERTS)}, **sizes)
    with pytest.raises(ValueError, match=f"has no tensor {BLOCK}.experts.0.gate_proj.bias"):
        om.load(tmp_path, 0)


def test_a_stack_with_more_experts_than_the_router(tmp_path):
    tensors = {name: None for expert in range(EXPERTS) for name in mlp(f"{BLOCK}.experts.{expert}")}
    tensors[f"{BLOCK}.experts.gate_up_proj"] = torch.ones(EXPERTS + 1, 2 * INTERMEDIATE, HIDDEN)
    tensors[f"{BLOCK}.experts.down_proj"] = torch.ones(EXPERTS + 1, HIDDEN, INTERMEDIATE)
    with pytest.raises(ValueError, match=r"shape \[5, 64, 48\], but the configuration has 4"):
        om.load(write(tmp_path, tensors=tensors), 0)


@pytest.mark.parametrize("table", [torch.full((7, 2), EXPERTS), torch.ones(7, 2), torch.tensor(1)])
def test_a_table_of_experts_that_is_no_such_thing(tmp_path, table):
    write(tmp_path, "deepseek_v4", {f"{BLOCK}.gate.tid2eid": table}, n_shared_experts=0)
    with pytest.raises(ValueError, match=r"tid2eid: .* must be \[vocabulary, 2\] integers from 0"):
        om.load(tmp_path, 0)


def test_only_the_language_models_layers_count(tmp_path):
    x, router = torch.randn(9, HIDDEN), torch.ones(EXPERTS, HIDDEN)
    expected = om.load(write(tmp_path), 0)(x)
    others = {
        f"{name}.layers.0.mlp.gate.weight": router.clone() for name in ("mtp", "talker.model")
    }
    assert torch.equal(om.load(write(tmp_path, tensors=others), 0)(x), expected)
    with pytest.raises(ValueError, match="has two MoE blocks for layer 0"):
        om.load(write(tmp_path, tensors={"layers.0.ffn.gate.weight": router}), 0)


def test_a_layers_own_settings(tmp_path):
    own = {"00": {"num_experts_per_tok": 3}, "1": {"num_experts_per_tok": 1}}
    assert om.load(write(tmp_path, per_layer_config=own), 0).router.top_k == 3


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        *(("num_experts", size, "from 1 to 4096") for size in (0, 4097, 10**12, 10**30, True, 4.5)),
        ("num_experts", [], "a list with one for layer 0"),
        ("hidden_size", 10**12, "from 1 to 131072"),
        ("moe_intermediate_size", -1, "from 1 to 131072"),
        ("num_experts_per_tok", 5, "at most the 4 experts"),
        ("n_group", 3, "a divisor of the 4 experts"),
        ("topk_group", 2, "at most the 1 groups"),
        ("n_shared_experts", -1, "from 0 to"),
        *(("routed_scaling_factor", scale, "finite") for scale in (torch.nan, 1e39, 10**400)),
        ("norm_topk_prob", "false", "a bool"),
        ("scoring_func", "softmax", "one of sigmoid"),
        ("scoring_func", ["sigmoid"], "one of sigmoid"),
        ("activation_situ_beta", -4.0, "finite number of 0 or more"),
        ("hidden_act", "\x1b[2J", "one of silu"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_value_that_cannot_be_served_is_named(tmp_path, key, value, expected):
    with pytest.raises(ValueError, match=f"config.json: {key} is .*, but .*{expected}") as caught:
        om.load(write(tmp_path, "glm4_moe", **{key: value}), 0)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    "changes", [{"num_experts": 4096}, {"hidden_size": 131072}, {"moe_intermediate_size": 131072}]
)
def test_sizes_are_checked_against_the_tensors_before_anything_is_allocated(tmp_path, changes):
    with pytest.raises(ValueError, match="but the configuration needs"):
        om.load(write(tmp_path, **changes), 0)
