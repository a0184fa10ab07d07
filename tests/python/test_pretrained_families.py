"""`from_pretrained`, `save_pretrained` and `octomoe quantize --format` for every family that loads.

Only the MoE blocks have weights. The rest of each model is empty, and is never run.
"""

import math
import warnings

import pytest
import torch
from transformers import CompressedTensorsConfig, PreTrainedModel

import octomoe as om
from architectures import ARCHITECTURES, HIDDEN, VOCABULARY, Model, blocks_of
from models import FP32_ERROR, error_of
from octomoe._recipe import Recipe
from octomoe.checkpoint.families import REFUSED
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.quantizing import quantize_checkpoint
from octomoe.integrations.transformers import from_pretrained
from octomoe.integrations.transformers.modules import Replacement

#: One for each way in which a family names or holds its experts.
_DIFFERENT = ("ergo", "gpt_oss", "granitemoe", "jetmoe", "mixtral", "nemotron_h")
LOADED = [
    pytest.param(name, marks=() if name in _DIFFERENT else pytest.mark.slow)
    for name in ARCHITECTURES
    if name not in REFUSED
]
RECIPE = {"format": "int4", "group_size": 8}


@pytest.fixture(autouse=True)
def _leaving_the_rest_on_meta(monkeypatch):
    """Vision towers and the like have their published sizes."""

    def only_buffers(model, *_):
        for name, buffer in [*model.named_non_persistent_buffers()]:
            holder, _, key = name.rpartition(".")
            setattr(model.get_submodule(holder), key, torch.empty_like(buffer, device="cpu"))

    monkeypatch.setattr(PreTrainedModel, "_move_missing_keys_from_meta_to_device", only_buffers)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda *_: None)  # Not for meta.


def results(model, whole, inputs):
    """Of the blocks of `whole`, run as those of `model` are."""
    model.layers = blocks_of(whole)
    with torch.no_grad():
        return torch.stack([model.result(index, *inputs) for index in model.layers])


def save_blocks(whole, folder):
    state = {name: tensor for name, tensor in whole.state_dict().items() if not tensor.is_meta}
    whole.save_pretrained(folder, state_dict=state)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.usefixtures("fp32_arithmetic")
@pytest.mark.parametrize("architecture", LOADED)
def test_a_family_loads_is_quantised_and_is_saved(architecture, tmp_path):
    model = Model(architecture)
    model.save(source := tmp_path / "source")
    inputs = torch.randn(2, 9, HIDDEN), torch.randint(VOCABULARY, (2, 9))
    expected = results(model, model.model, inputs)

    plain = from_pretrained(source)
    assert any(isinstance(module, Replacement) for module in plain.modules())
    assert error_of(results(model, plain, inputs), expected) < FP32_ERROR
    save_blocks(plain, tmp_path / "plain")
    own = type(plain).from_pretrained(tmp_path / "plain", experts_implementation="eager")
    assert torch.equal(results(model, own, inputs), expected)
    assert plain.num_parameters() == own.num_parameters()

    rounded = from_pretrained(source, **RECIPE)
    wanted = results(model, rounded, inputs)
    assert 1e-3 < (wanted - expected).norm() / expected.norm() < 0.2
    save_blocks(rounded, tmp_path / "saved")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        recipe = Recipe.of("", **RECIPE, zero_points=False)
        quantize_checkpoint(Files(source), tmp_path / "made", torch.device("cpu"), recipe=recipe)
    for folder in (tmp_path / "saved", tmp_path / "made"):
        assert torch.equal(results(model, from_pretrained(folder), inputs), wanted)
        for index, result in zip(model.layers, wanted, strict=True):
            assert error_of(om.load(folder, index)(*inputs), result) < FP32_ERROR

    pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
    try:
        # Llama 4's would be expanded by the whole model's first call.
        expanding = CompressedTensorsConfig(dequantize=True) if architecture == "llama4" else None
        theirs = type(plain).from_pretrained(
            tmp_path / "made", experts_implementation="eager", quantization_config=expanding
        )
        error = error_of(results(model, theirs, inputs), wanted)
    except (RuntimeError, NotImplementedError, AttributeError, ValueError):
        error = math.inf
    assert (error < FP32_ERROR) == (not said), "`quantize` warns exactly where transformers fails"
