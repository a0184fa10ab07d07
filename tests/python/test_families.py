"""om.load against every MoE architecture that the installed transformers has."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octomoe as om
from architectures import (
    ARCHITECTURES,
    EXPERTS,
    HIDDEN,
    LATENT,
    VOCABULARY,
    Model,
    language_config,
    model_class,
)
from models import FP32_ERROR, edit_config, edit_tensors, error_of
from octomoe.checkpoint.config import read_config
from octomoe.checkpoint.families import FAMILIES, REFUSED
from octomoe.checkpoint.files import Files

LOADED = [name for name in ARCHITECTURES if name not in REFUSED]
#: Those with a norm that needs a sum whole, and the argument of `load` that it rules out.
UNSPLIT = {"axk1": ("experts", "shard"), "ergo": ("shard",), "muse_spark": ("shard",)}
#: The sizes that have no default in some families.
SIZES = "^(num_experts|n_routed_experts|num_experts_per_tok|top_k_experts|moe_intermediate_size)$"


def inputs():
    return torch.randn(2, 9, HIDDEN), torch.randint(VOCABULARY, (2, 9))


def saved(architecture, folder, **changes):
    if architecture not in ARCHITECTURES:
        pytest.skip(f"this transformers has no {architecture}")
    model = Model(architecture, **changes)
    model.save(folder)
    return model


def assert_matches(model, folder, device="cpu"):
    x, input_ids = inputs()
    assert model.layers
    for index in model.layers:
        result = om.load(folder, index, device=device)(x.to(device), input_ids.to(device))
        assert error_of(result, model.result(index, x, input_ids)) < FP32_ERROR


def test_every_architecture_is_loaded_or_refused():
    assert len(ARCHITECTURES) >= 60
    assert {*ARCHITECTURES} <= {*FAMILIES, *REFUSED}


def test_the_manual_lists_them_all():
    manual = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    assert {*FAMILIES, *REFUSED} <= set(re.findall(r"`(\w+)`", manual))


@pytest.mark.parametrize("architecture", LOADED)
def test_a_layer_and_its_parts_are_the_models_block(architecture, tmp_path, device):
    model = saved(architecture, tmp_path)
    assert_matches(model, tmp_path, device)
    model.save(tmp_path / "own", save_original_format=False)
    assert_matches(model, tmp_path / "own", device)

    index, (x, input_ids) = max(model.layers), inputs()
    splits = {
        "experts": [range(5), range(5, EXPERTS)],
        "shard": [(0, 2), (1, 2)],
        "gpu_bytes": [200_000],
    }
    for name, values in splits.items():
        parts = (om.load(tmp_path, index, device=device, **{name: value}) for value in values)
        if name in UNSPLIT.get(architecture, ()):
            with pytest.raises(ValueError, match=f"{name} asks for a part, .* would not add up"):
                next(parts)
            continue
        total = sum(part(x.to(device), input_ids.to(device)) for part in parts)
        assert error_of(total, model.result(index, x, input_ids)) < FP32_ERROR


@pytest.mark.parametrize("architecture", LOADED)
def test_the_defaults_are_transformers(architecture, tmp_path):
    text = language_config(model_class(architecture).config_class())
    full = json.loads(text.to_json_string(use_diff=False))
    unset = {key: 8 for key, value in full.items() if value is None and re.search(SIZES, key)}

    def read(**values):
        (tmp_path / "config.json").write_text(json.dumps(values | unset))
        config = vars(read_config(Files(tmp_path)))
        return config | {"shared": bool(config["shared"])}

    assert read(model_type=text.model_type) == read(**full)


@pytest.mark.parametrize("architecture", sorted({*ARCHITECTURES} & {*REFUSED}))
def test_the_rest_are_refused_with_what_is_lacking(architecture, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": architecture}))
    with pytest.raises(ValueError, match=f"cannot be loaded: {REFUSED[architecture]}"):
        om.load(tmp_path, 0)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("cohere2_moe", {"expert_selection_fn": "softmax"}),
        ("cohere2_moe", {"shared_expert_combination_strategy": "sum", "norm_topk_prob": True}),
        ("cohere2_moe", {"num_shared_experts": 0}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"n_shared_experts": 0, "norm_topk_prob": None}),
        ("deepseek_v4", {"scoring_func": "sqrtsoftplus", "n_shared_experts": 2}),
        ("granitemoeshared", {"shared_intermediate_size": 0}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 2, 3, 4]}),
        ("lfm2_moe", {"use_expert_bias": False}),
        ("mixtral", {"moe_intermediate_size": 8, "norm_topk_prob": False, "n_shared_experts": 1}),
        ("nemotron_h", {"moe_latent_size": None, "mlp_hidden_act": "relu2"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_other_settings(architecture, changes, tmp_path):
    assert_matches(saved(architecture, tmp_path, **changes), tmp_path)


@pytest.mark.parametrize("intermediate", [64, HIDDEN // 2, HIDDEN])
@pytest.mark.parametrize("published", [False, True])
def test_qwen3_vl_either_way_round_even_where_a_stack_is_square(tmp_path, intermediate, published):
    model = saved("qwen3_vl_moe", tmp_path, moe_intermediate_size=intermediate)
    model.save(tmp_path, save_original_format=False)
    if published:
        edit_tensors(
            tmp_path, lambda own: own.update({k: v.mT for k, v in own.items() if v.dim() == 3})
        )
    assert_matches(model, tmp_path)


def test_minimax_m3_with_its_shared_gate_and_up_apart(tmp_path):
    model = saved("minimax_m3_vl", tmp_path)

    def part(tensors):
        for name in [name for name in tensors if "gate_up_proj" in name]:
            for own, half in zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True):
                tensors[name.replace("gate_up", own)] = half.clone()

    edit_tensors(tmp_path, part)
    assert_matches(model, tmp_path)


@pytest.mark.parametrize("up_cap", [1.5, None])
def test_kimi_k3s_latent_experts(tmp_path, up_cap):
    """transformers has no such block, so it is composed here from Kimi Linear's."""
    model = saved("kimi_linear", tmp_path)
    block = model.layers[1]["mlp"]
    down, up = torch.randn(LATENT, HIDDEN) / 10, torch.randn(HIDDEN, LATENT) / 6
    gain, name = torch.rand(LATENT) + 0.5, "model.layers.1.block_sparse_moe"

    def narrow(tensors):
        for key in [key for key in tensors if key.startswith(f"{name}.experts.")]:
            tensors[key] = tensors[key][:LATENT] if ".w2." in key else tensors[key][:, :LATENT]
        for key, tensor in {"down_proj": down, "up_proj": up, "norm": gain}.items():
            tensors[f"{name}.routed_expert_{key}.weight"] = tensor

    edit_tensors(tmp_path, narrow)
    edit_config(tmp_path, routed_expert_hidden_size=LATENT, latent_moe_use_norm=True)
    caps = {"activation_situ_beta": 0.7, "activation_situ_linear_beta": up_cap}
    edit_config(tmp_path, hidden_act="situ", **caps)

    def situ(gate, up):
        up = up if up_cap is None else up_cap * torch.tanh(up / up_cap)
        return 0.7 * torch.tanh(gate / 0.7) * gate.sigmoid() * up

    def mlp(x, gate, up, down):
        return situ(x @ gate.T, x @ up.T) @ down.T

    x, experts = torch.randn(9, HIDDEN), block.experts
    _, weights, ids = block.gate(x)
    padded = torch.nn.functional.pad(x @ down.T, (0, HIDDEN - LATENT))
    each = [
        mlp(padded, *first.chunk(2), second)
        for first, second in zip(experts.gate_up_proj, experts.down_proj, strict=True)
    ]
    chosen = torch.stack(each, 1)[torch.arange(9)[:, None], ids, :LATENT]
    routed = (weights[..., None] * chosen).sum(1)
    shared = mlp(x, *block.shared_experts.parameters())
    expected = torch.rms_norm(routed, [LATENT], gain, 0.03) @ up.T + shared
    assert error_of(om.load(tmp_path, 1)(x), expected) < FP32_ERROR
    with pytest.raises(ValueError, match="normalises the routed experts' sum"):
        om.load(tmp_path, 1, experts=range(2))


@pytest.mark.usefixtures("fp32_arithmetic")
def test_inkling2s_own_nvfp4(tmp_path):
    model = saved("inkling2_loop", tmp_path)
    index = max(model.layers)
    experts = model.layers[index]["mlp"].experts

    def pack(tensors):
        for own, stack in (("w13", experts.gate_up_proj), ("w2", experts.down_proj)):
            (name,) = (key for key in tensors if key.endswith(f"{index}.mlp.experts.{own}_weight"))
            weight = om.quantize(tensors[name], "nvfp4")
            tensors[name], tensors[f"{name}_scale"] = weight.data, weight.scale
            tensors[f"{name}_amax"] = weight.global_scale * 2048
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor(2048.0)
            stack.copy_(om.quantize(stack, "nvfp4").dequantize())

    edit_tensors(tmp_path, pack)
    assert om.load(tmp_path, index).experts.down.format == "nvfp4"
    assert_matches(model, tmp_path)


@pytest.mark.parametrize(
    "architecture",
    ["axk1", "ergo", "gemma4", "jetmoe", "kolibri1", "longcat_flash", "muse_spark", "qwen2_moe"],
)
def test_a_layer_with_extras_compiles(architecture, tmp_path):
    layer = om.load(tmp_path, max(saved(architecture, tmp_path).layers))
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, _ = inputs()
    assert error_of(compiled(x), layer(x)) < FP32_ERROR


def test_loading_needs_no_transformers(tmp_path):
    saved("granitemoe", tmp_path)
    program = "import sys; sys.modules['transformers'] = None; import octomoe; "
    program += "print(octomoe.load(sys.argv[1], 0))"
    assert b"12 of 12 experts" in subprocess.check_output([sys.executable, "-c", program, tmp_path])
