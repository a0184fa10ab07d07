"""Whole transformers models on octomoe, against transformers' own implementation."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8, mxfp4

import models
import octomoe as om
from models import error_of, make_model
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.integrations.transformers import patch, register
from octomoe.integrations.transformers.modules import ExpertsModule

#: Two layers of FP32 on each side.
FP32_ERROR = 1e-4


@pytest.fixture
def calls(monkeypatch):
    """Those that reach the library."""
    seen, run = [], om._native.run
    monkeypatch.setattr(om._native, "run", lambda *given: seen.append(run(*given)))
    return seen


def prompt(device="cpu"):
    return torch.randint(2, models.VOCABULARY, (2, 6), device=device)


def assert_same_model(ours, theirs, bound=FP32_ERROR):
    tokens = prompt(theirs.device)
    assert error_of(ours(tokens).logits, theirs(tokens).logits) < bound
    options = {"max_new_tokens": 4, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    generated = ours.generate(tokens, **options)
    # Each new token is their best one too, or within the error of it.
    logits = theirs(generated).logits[:, 5:-1]
    chosen = logits.gather(-1, generated[:, 6:, None])[..., 0]
    assert (logits.amax(-1) - chosen <= bound * logits.norm(dim=-1)).all()


@pytest.mark.parametrize("family", [name for name in models.FAMILIES if name != "llama4_text"])
def test_the_registry(family, device, tmp_path, calls):
    theirs = make_model(family)
    theirs.save_pretrained(tmp_path)
    om.integrations.transformers.register()
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="octomoe"
    )
    assert_same_model(ours.to(device), theirs.to(device))
    assert len(calls) >= 5
    assert all(map(torch.equal, ours.state_dict().values(), theirs.state_dict().values()))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_patch(family, device, calls):
    theirs = make_model(family)
    ours = patch(patch(copy.deepcopy(theirs)))
    assert_same_model(ours.to(device), theirs.to(device))
    assert len(calls) >= 5


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_bf16(family, device):
    theirs = make_model(family).bfloat16().to(device)
    ours = patch(copy.deepcopy(theirs))
    x = torch.randn(1, 20, models.HIDDEN, dtype=torch.bfloat16, device=device)
    # Their own roundings, of which there are more, add to ours.
    assert error_of(models.block_result(ours, 1, x), models.block_result(theirs, 1, x)) < 0.02


def test_the_registry_follows_a_models_weights():
    theirs = make_model("mixtral")
    ours, tokens = patch(make_model("mixtral").half()), prompt()
    ours(tokens)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=True)
    assert (
        error_of(ours.float()(tokens).logits, theirs(tokens).logits) < 1e-3
    )  # Rotary tables were FP16.


@pytest.mark.parametrize("family", ["llama4_text", "mixtral"])
def test_patch_frees_the_originals(family):
    model = make_model(family)
    originals = [weakref.ref(tensor) for tensor in model.parameters() if tensor.dim() == 3]
    patch(model, format="fp8")
    gc.collect()
    assert [original() for original in originals] == [None] * 4
    formats = [
        module.experts.down.format
        for module in model.modules()
        if isinstance(getattr(module, "experts", None), om.Experts)
    ]
    assert formats == ["fp8"] * 2


@pytest.mark.parametrize("expanded", [True, False])
def test_gpt_oss_in_mxfp4(tmp_path, device, expanded):
    models.save_as_mxfp4(make_model("gpt_oss"), tmp_path)
    theirs = models.dequantized(tmp_path, transformers.Mxfp4Config)
    ours = copy.deepcopy(theirs)
    for layer in () if expanded else ours.model.layers:
        layer.mlp.experts = mxfp4.Mxfp4GptOssExperts(ours.config)
    patch(ours.to(device), format="mxfp4")
    module = ours.model.layers[1].mlp.experts
    assert isinstance(module, ExpertsModule)
    assert module.experts.down.format == "mxfp4"
    assert torch.equal(
        module.experts.down.dequantize().cpu(), theirs.model.layers[1].mlp.experts.down_proj.mT
    )
    assert_same_model(ours, theirs.to(device), 0.02)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mixtral", "deepseek_v3", "deepseek_v4", "glm4_moe"]
)
def test_transformers_loads_what_quantize_writes(family, original_names, tmp_path):
    model = make_model(family)
    model.save_pretrained(
        tmp_path / "in", max_shard_size="2MB", save_original_format=original_names
    )
    quantize_checkpoint(Files(tmp_path / "in"), tmp_path / "out", torch.device("cpu"))
    theirs = models.dequantized(tmp_path / "out", transformers.FineGrainedFP8Config)
    for (name, before), after in zip(
        model.state_dict().items(), theirs.state_dict().values(), strict=True
    ):
        expected = om.quantize(before).dequantize() if ".experts." in name else before
        torch.testing.assert_close(after, expected, rtol=1e-6, atol=0)

    x = torch.randn(1, 4, models.HIDDEN)
    assert error_of(om.load(tmp_path / "out", 1)(x), models.block_result(theirs, 1, x)) < 0.01


def test_an_fp8_model(tmp_path, device, monkeypatch, calls):
    make_model("qwen3_moe").save_pretrained(tmp_path / "in")
    quantize_checkpoint(Files(tmp_path / "in"), tmp_path / "out", torch.device("cpu"))
    theirs = models.dequantized(tmp_path / "out", transformers.FineGrainedFP8Config)
    # Without a GPU it would expand the weights, since its own FP8 kernels need one.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    register()
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", experts_implementation="octomoe"
    )
    assert isinstance(ours.model.layers[0].mlp.experts, finegrained_fp8.FP8Experts)
    assert_same_model(ours.to(device), theirs.to(device), 0.02 if device == "cpu" else 0.08)
    assert len(calls) >= 5


@pytest.mark.parametrize(
    ("family", "patched"), [("mixtral", False), ("gpt_oss", True), ("llama4_text", True)]
)
def test_a_model_compiles_with_no_eager_call_first(family, patched):
    register()
    theirs = make_model(family)
    ours = copy.deepcopy(theirs)
    patch(ours) if patched else ours.set_experts_implementation("octomoe")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=patched, backend="aot_eager")
    tokens = prompt()
    assert error_of(compiled(tokens, use_cache=False).logits, theirs(tokens).logits) < FP32_ERROR


def test_an_unknown_activation_is_refused():
    model = make_model("mixtral", hidden_act="mish")
    with pytest.raises(ValueError, match="MixtralExperts has an activation that octomoe lacks"):
        patch(model)


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="model is a Linear, which has no experts"):
        patch(torch.nn.Linear(2, 2))
