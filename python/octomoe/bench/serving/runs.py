"""An engine in a process of its own, which starts, waits for its turn, and is timed."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

#: The engine stays on loopback, reports no usage, and runs in the process that times it.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OCTOMOE_VLLM": "0",
    "OCTOMOE_GPU_BYTES": "",
}

#: For engines on one GPU. With a size for the KV cache, the share is only checked to be free.
SHARING = {"kv_cache_memory_bytes": 8 << 30, "gpu_memory_utilization": 0.1}

POLL_S = 0.2
_LOG_LINES = 30


class Run:
    """`stack` ends the process, if it is still there.

    Args:
        worker: Its command. `folder`, `name`, a file for the figures, `options` and the batch sizes
            follow.
        failure: Begins the error, should it fail.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack,
        worker: Sequence[str],
        folder: Path,
        name: str,
        batches: Sequence[int],
        *,
        options: Mapping[str, object],
        environment: Mapping[str, str],
        failure: str,
    ) -> None:
        self.name, self._failure_text = name, failure
        own = folder / name
        own.mkdir()
        self._result, self._log = own / "figures.json", own / "log"
        arguments = [str(folder), name, str(self._result), json.dumps(options), *map(str, batches)]
        # It would spend minutes compiling dense kernels for batch sizes that never come.
        warm_up = {"VLLM_DEEP_GEMM_WARMUP": "skip"}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*worker, *arguments],
                env={**os.environ, **ENVIRONMENT, **warm_up, **environment},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def has_started(self) -> bool:
        if self._process.poll() is not None:
            raise self._failure()
        return self._result.exists()

    def measure(self) -> dict[str, Any]:
        self._process.communicate(b"\n")
        if self._process.returncode != 0:
            raise self._failure()
        figures: dict[str, Any] = json.loads(self._result.read_bytes())
        return figures

    def _failure(self) -> ValueError:
        end = "\n".join(self._log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES:])
        return ValueError(
            f"{self._failure_text} If the model does not fit, pass --layers. Its log ends:\n{end}"
        )


def measure_in_turn(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """Each one's figures, once all have started."""
    while [run for run in runs if not run.has_started()]:  # Each may have failed.
        time.sleep(POLL_S)
    return {run.name: run.measure() for run in runs}
