"""The life of a patched model: saving, loading, hooks, adapters, offloading and pickling."""

import copy
import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM

from models import error_of, make_model
from octomoe.integrations.transformers import from_pretrained, patch, register
from octomoe.integrations.transformers.modules import Replacement

TOKENS = torch.arange(3, 19)[None]
FP32_ERROR = 1e-4
HALF = 3_500_000  #: Of a small model's experts, in bytes.


def logits_of(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits


def experts_of(model, index=0):
    layer = model.model.layers[index]
    return layer.feed_forward if hasattr(layer, "feed_forward") else layer.mlp.experts


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_untouched(model):
    assert not any(isinstance(module, Replacement) for module in model.modules())
    assert model.config._experts_implementation == "eager"


@pytest.mark.parametrize("family", ["llama4_text", "qwen3_moe", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("options", [{}, {"format": "fp32"}, {"gpu_bytes": HALF}], ids=str)
def test_a_saved_model_reloads_the_same(tmp_path, family, options):
    original = make_model(family)
    patch(copy.deepcopy(original), **options).save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(reloaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path):
    other = make_model("llama4_text")
    state = patch(copy.deepcopy(other)).state_dict()
    patch(make_model("llama4_text")).save_pretrained(tmp_path, state_dict=state)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("part", ["", "model", "model.layers.1"])
def test_quantised_experts_are_saved_over_a_checkpoint(tmp_path, part):
    model = make_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    patch(model.get_submodule(part), format="fp8")
    model.save_pretrained(tmp_path)
    assert error_of(logits_of(from_pretrained(tmp_path)), logits_of(model)) < FP32_ERROR


def test_experts_that_cannot_be_saved_leave_a_checkpoint_as_it_was(tmp_path):
    model = make_model("qwen3_moe", moe_intermediate_size=160)
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    patch(model, format="fp8").config.rms_norm_eps = 0.5
    with pytest.raises(ValueError, match=r"scales that gate and up share.*nothing was written"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("stored/patched-*")), ids=str)
def test_a_state_dict_of_the_first_release(path):
    with safe_open(path, "pt") as file:
        facts = file.metadata()
    config = AutoConfig.for_model(facts["family"], **json.loads(facts["config"]))
    model = patch(AutoModelForCausalLM.from_config(config).eval(), **json.loads(facts["patch"]))
    state = load_file(path)
    expected = state.pop("logits")
    model.load_state_dict(state)
    with torch.no_grad():
        logits = model(torch.arange(8)[None]).logits
    assert error_of(logits[:, 1:], expected[:, 1:]) < 0.01  # The first token is padding.


def _functional(model, state, _):
    return torch.func.functional_call(model, state, (TOKENS,)).logits


def _assigned(model, state, _):
    model.load_state_dict(state, assign=True)
    return logits_of(model)


def _by_accelerate(model, state, folder):
    save_file({k: v.contiguous() for k, v in state.items()}, folder / "model.safetensors")
    accelerate.load_checkpoint_in_model(model, str(folder), device_map={"": "cpu"})
    return logits_of(model)


def _through_data(model, state, _):
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = state[name].clone()
    return logits_of(model)


def _from_meta(model, state, _):
    model.model.layers.to("meta").to_empty(device="cpu")
    model.load_state_dict(state)
    return logits_of(model)


@pytest.mark.parametrize("way", [_functional, _assigned, _by_accelerate, _through_data, _from_meta])
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama4_text", {}), ("gpt_oss", {}), ("qwen3_moe", {"format": "int8", "gpu_bytes": 900_000})],
)
def test_a_model_runs_what_its_state_dict_holds(tmp_path, way, family, options):
    model, other = (patch(make_model(family), **options) for _ in range(2))
    own = logits_of(model)
    assert torch.equal(way(model, other.state_dict(), tmp_path), logits_of(other))
    if way is _functional:
        assert torch.equal(logits_of(model), own)


def test_offloading_a_patched_model_frees_its_experts(tmp_path):
    model = patch(make_model("qwen3_moe"), format="int8")
    expected, held = logits_of(model), weakref.ref(experts_of(model).experts_down_data)
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"), offload_buffers=True)
    for _ in range(2):
        with torch.no_grad():
            assert torch.equal(model(TOKENS).logits, expected)
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("options", [{}, {"format": "fp32"}, {"gpu_bytes": HALF}], ids=str)
def test_a_model_with_a_layer_on_disk(tmp_path, device, family, options):
    (original := make_model(family)).save_pretrained(tmp_path / "model")
    names = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(names, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "disk"
    )
    patch(model, **options)
    for _ in range(2):
        assert error_of(logits_of(model), logits_of(original)) < FP32_ERROR
    if "gpu_bytes" not in options:
        assert not any(tensor.is_cuda for tensor in experts_of(model, 1).state_dict().values())


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_hooks_are_kept_and_their_handles_work(family):
    model = make_model(family)
    plain, module = logits_of(model), experts_of(model)

    def double(_, arguments, options):
        return (2 * arguments[0], *arguments[1:]), options

    def negate(_, __, result):
        return (-result[0], result[1]) if isinstance(result, tuple) else -result

    handles = [
        module.register_forward_pre_hook(double, with_kwargs=True),
        module.register_forward_hook(negate),
    ]
    hooked = logits_of(model)
    assert error_of(logits_of(patch(model, format="fp32")), hooked) < FP32_ERROR
    for handle in handles:
        handle.remove()
    assert error_of(logits_of(model), plain) < FP32_ERROR < error_of(hooked, plain)


class Shifted(torch.nn.Module):
    """Adds to a weight at each call, which is how peft applies LoRA to experts."""

    def forward(self, weight):
        return weight + torch.linspace(-0.05, 0.05, weight.shape[-1])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_parametrised_weight_is_applied(family):
    theirs = make_model(family)
    ours = patch(copy.deepcopy(theirs))
    for model in (ours, theirs):
        parametrize.register_parametrization(experts_of(model), "down_proj", Shifted())
    assert error_of(logits_of(ours), logits_of(theirs)) < FP32_ERROR


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_experts_is_applied_in_place_and_refuses_replacement(family):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    lora = peft.LoraConfig(
        target_modules=[], target_parameters=["mlp.experts.down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(make_model(family), lora).eval()
    expected = logits_of(model)
    with pytest.raises(ValueError, match="an adapter on its experts"):
        patch(model, format="fp8")
    assert_untouched(model)
    assert error_of(logits_of(patch(model)), expected) < FP32_ERROR


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda own: own.register_forward_hook(lambda *_: None), "hooks on its experts"),
        (lambda own: parametrize.register_parametrization(own, "down_proj", Shifted()), "paramet"),
        (lambda own: setattr(own, "forward", lambda x: x), "a forward that is not its class's"),
        (lambda own: setattr(own, "act_fn", torch.nn.Mish()), "an activation that octomoe lacks"),
        (lambda own: own.to("meta"), "on the meta device"),
    ],
)
def test_a_refusal_at_the_last_layer_leaves_the_model_as_it_was(spoil, message):
    model = make_model("llama4_text")
    spoil(experts_of(model, 1).experts)
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert_untouched(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gpu_bytes": 0, "counts": [1]}, "counts has shape"), ({"format": "int4"}, "shape")],
)
def test_a_bad_option_leaves_the_model_as_it_was(options, message):
    model = make_model("qwen3_moe", moe_intermediate_size=33)
    with pytest.raises(ValueError, match=message):
        patch(model, **options)
    assert_untouched(model)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_later_format_is_applied_once(family):
    model = make_model(family)
    expected = logits_of(patch(copy.deepcopy(model), format="int8"))
    patch(patch(model, format="fp32"), format="int8")
    assert torch.equal(logits_of(patch(model, format="int8")), expected)
    with pytest.raises(ValueError, match="format is 'int4', but the experts are already int8"):
        patch(model, format="int4")


def test_a_nan_code_is_refused():
    model = make_model("qwen3_moe")
    weight = experts_of(model, 1).down_proj
    weight.data = weight.data.to(torch.float8_e4m3fn)
    weight.data.view(torch.uint8)[3, 2, 1] = 0xFF
    with pytest.raises(ValueError, match=r"down_proj has a NaN"):
        patch(model)


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    patched = [patch(make_model("qwen3_moe")), patch(make_model("llama4_text"), format="int8")]
    torch.save(patched, tmp_path / "models.pt")
    program = (
        "import sys, torch; models = torch.load(sys.argv[1], weights_only=False); "
        "torch.save([m(torch.arange(3, 19)[None]).logits for m in models], sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "models.pt"], check=True)
    for model, result in zip(patched, torch.load(tmp_path / "models.pt"), strict=True):
        assert error_of(result, logits_of(model)) < FP32_ERROR


_DBRX = {"d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 8}
_DBRX |= {"ffn_config": {"ffn_hidden_size": 8}, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8}}
_SMALL = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama4_text", _SMALL), ("jetmoe", _SMALL), ("dbrx", _DBRX)]
)
def test_a_model_that_the_registry_misses_says_so(tmp_path, family, sizes):
    register()
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="does not run on octomoe"):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="octomoe")
