"""`octomoe bench MODEL --engine vllm`, which takes the whole GPU."""

import json
import subprocess
import sys

import pytest

from models import make_model
from vllm_setup import DEVICE


@pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
def test_it_runs_the_engine_with_and_without_us(tmp_path):
    """`OCTOMOE_VLLM` is set here, and must not reach the run without us."""
    model = make_model("qwen3_moe").bfloat16()
    model.config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
    model.config.save_pretrained(tmp_path)
    command = [sys.executable, "-c", "from octomoe.cli import main; main()", "bench", tmp_path]
    command += ["--engine", "vllm", "--layers", "1", "--tokens", "1,4", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (result["format"], result["version"]) == ("octomoe-serving-bench", 1)
    assert result["octomoe"]["kernels"] == {"octomoe": 1}
    assert "octomoe" not in result["engine"]["kernels"]
    for figures in (result["engine"], result["octomoe"]):
        assert list(figures["decode_ms"]) == ["1", "4"]
        assert figures["kv_cache_bytes"] > 0
