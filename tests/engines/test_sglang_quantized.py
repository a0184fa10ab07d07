"""SGLang's own models and loaders read what `octomoe quantize --format` writes."""

import pytest
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_loader import get_model

from quantized import FORMATS, assert_block, write_model
from sglang_setup import DEVICE, engine, runner_backend, seeded_and_logged  # noqa: F401


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "deepseek_v3"])
def test_a_quantised_checkpoint_loads(monkeypatch, request, tmp_path, family, format):
    if (family, format) == ("mixtral", "mxfp4"):
        why = "SGLang's Mixtral looks for a parameter that its MXFP4 method does not make"
        request.applymarker(pytest.mark.xfail(reason=why, raises=KeyError, strict=True))
    if DEVICE == "cpu":  # Or its attention, which never runs here, would import vLLM.
        monkeypatch.setattr("sglang.srt.layers.rotary_embedding.base._is_cpu", True)
    folder = write_model(family, format, tmp_path)
    with runner_backend("auto"):
        model = get_model(
            model_config=ModelConfig(str(folder)),
            load_config=LoadConfig(),
            device_config=DeviceConfig(DEVICE),
        )
    assert_block(model, folder, DEVICE)
