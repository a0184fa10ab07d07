"""vLLM generating on octomoe and on its own back end, compiled and with CUDA graphs."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

import vllm_checkpoints
import vllm_generate
from vllm_setup import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")

#: Each with the error allowed. Both back ends round FP8 activations, each in its own way, which
#: leaves 4% of a layer's result; BF16 ones leave under 1%.
MODELS = {"qwen3_fp8": 0.08, "gpt_oss_mxfp4": 0.03, "deepseek_int4": 0.03, "granite": 0.03}

#: Rounding makes a few tokens choose another expert. A wrong expert reaches a quarter of them.
SHARE = 0.85


def generate(folder, backend, budget=""):
    result, log = folder / f"{backend}{budget}.pt", folder / f"{backend}{budget}.log"
    command = [sys.executable, vllm_generate.__file__, folder, backend, result]
    environment = os.environ | {"OCTOMOE_VLLM": "", "HF_HUB_OFFLINE": "1"}
    environment["VLLM_CACHE_ROOT"] = str(folder / "cache")
    environment["OCTOMOE_GPU_BYTES"] = budget
    with log.open("w") as file:
        run = subprocess.run(command, env=environment, stdout=file, stderr=file, timeout=1800)
    text = log.read_text()
    assert run.returncode == 0, text[-5000:]
    assert text.count("octomoe takes") == (backend == "octomoe")
    assert "octomoe leaves" not in text
    assert ("of experts on the host" in text) == bool(budget)
    assert "Capturing CUDA graphs" in text
    return torch.load(result)


def error_of(result, expected):
    """That of all but the worst positions, beside the spread of their log-probabilities."""
    return ((result - expected).std(1) / expected.std(1)).quantile(SHARE)


@pytest.mark.parametrize("model", MODELS)
def test_log_probabilities_match_unless_an_expert_is_wrong(tmp_path, model):
    right, wrong = tmp_path / "right", tmp_path / "wrong"
    getattr(vllm_checkpoints, model)(right)
    vllm_checkpoints.spoil_one_expert(shutil.copytree(right, wrong))
    with ThreadPoolExecutor(3) as pool:
        folders, backends = (right, right, wrong), ("auto", "octomoe", "octomoe")
        own, ours, spoilt = pool.map(generate, folders, backends)
    for phase, expected in own.items():
        assert error_of(ours[phase], expected) < MODELS[model], phase
    assert error_of(spoilt["prefill"], own["prefill"]) > MODELS[model]


def test_log_probabilities_under_a_budget_match_the_all_gpu_runs(tmp_path):
    vllm_checkpoints.gpt_oss_mxfp4(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    size = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    with ThreadPoolExecutor(2) as pool:
        whole, split = pool.map(generate, [tmp_path] * 2, ["octomoe"] * 2, ["", str(size // 3)])
    for phase, expected in whole.items():
        assert error_of(split[phase], expected) < MODELS["gpt_oss_mxfp4"], phase
