"""vLLM's layer on two processes, which talk through its own groups."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.parametrize("mode", ["tensor", "expert", "data", "data and expert"])
def test_two_ranks_give_the_whole_layers_result(tmp_path, mode):
    """On the CPU, since NCCL wants a GPU for each."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    script = Path(__file__).with_name("vllm_rank.py")

    def run(rank):
        command = [sys.executable, script, mode, rank, tmp_path / "store"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    with ThreadPoolExecutor(2) as pool:
        for rank in pool.map(run, "01"):
            assert rank.returncode == 0, rank.stderr[-3000:]
