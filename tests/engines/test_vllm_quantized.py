"""vLLM's own models and loaders read what `octomoe quantize --format` writes."""

import vllm_setup  # isort: skip (it must come before vLLM)

import pytest
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model

from quantized import FORMATS, assert_block, write_model

pytest_plugins = ["vllm_layers"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
@pytest.mark.usefixtures("config")
def test_a_quantised_checkpoint_loads(tmp_path, family, format, monkeypatch):
    # With AMX, its dense layers would need the kernels of its CPU build.
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: False)
    folder = write_model(family, format, tmp_path)
    model_config = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    with set_current_vllm_config(config := VllmConfig(model_config=model_config)):
        model = get_model(vllm_config=config)
        with set_forward_context(None, config):
            assert_block(model, folder, vllm_setup.DEVICE)
