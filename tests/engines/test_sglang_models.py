"""SGLang's own models load small checkpoints, and their MoE blocks match transformers'."""

import pytest
import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.topk import TopKOutputFormat
from sglang.srt.model_loader import get_model

from cases import row_errors
from sglang_models import MODELS, write_model
from sglang_setup import DEVICE, engine, runner_backend, seeded_and_logged  # noqa: F401


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_models_block(caplog, monkeypatch, tmp_path, name):
    if DEVICE == "cpu":  # Or its attention, which never runs here, would import vLLM.
        monkeypatch.setattr("sglang.srt.layers.rotary_embedding.base._is_cpu", True)
    expected = write_model(name, tmp_path).model.layers[1].mlp
    with runner_backend("marlin" if name == "gpt-oss" else "auto"):  # SGLang's choices on Hopper.
        model = get_model(
            model_config=ModelConfig(str(tmp_path)),
            load_config=LoadConfig(),
            device_config=DeviceConfig(DEVICE),
        )
    outcomes = ("octomoe takes", "octomoe leaves")
    (line,) = (line for line in caplog.messages if line.startswith(outcomes))
    assert line.startswith("octomoe takes")
    block = model.model.layers[1].mlp
    routes_inside = block.topk.topk_config.output_format == TopKOutputFormat.BYPASSED
    assert routes_inside == (name != "deepseek")
    if routes_inside:  # Only on a GPU does SGLang choose this form itself.
        monkeypatch.setattr(block.topk, "forward", block.topk.forward_cuda)

    x = torch.randn(1, 7, model.config.hidden_size).bfloat16()
    wanted = expected(x.float())
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted
    with torch.compiler.set_stance("force_eager"):
        result = block(x[0].to(DEVICE))
    # The router's logits, the shared expert and the sum are each rounded to BF16 too.
    assert row_errors(result, wanted[0]).max() < 0.02
