"""The process that starts vLLM on one back end and times it.

Its arguments are a model's folder, a value for `--moe-backend`, the file to write, vLLM's further
options as JSON, and batch sizes. Once started it makes that file, empty, and waits for a line.
"""

import collections
import dataclasses
import itertools
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind

from octomoe.bench.serving.comparison import PREFILL, Figures, kernel_of
from octomoe.bench.serving.weights import randomise
from octomoe.hybrid import host, pinned

_PROMPT_TOKENS = 32
_SETTLING_STEPS = 8
TIMED_STEPS = 64
_ROUNDS = 5


class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        on_host = [parameter for parameter in model.parameters() if parameter.is_cpu]
        for parameter in on_host:  # vLLM would take minutes to draw them, on one core.
            vars(parameter)["dummy_weight_value"] = 0
        threads = torch.get_num_threads()
        torch.set_num_threads(host.cores())
        super().load_weights(model, model_config)
        torch.set_num_threads(threads)
        for parameter in (parameter for parameter in on_host if parameter.numel()):
            parameter.data = pinned.pinned(parameter.data)
        randomise(model, torch.device("cuda"))


class Engine:
    """vLLM with its defaults, but for what would only lengthen the wait."""

    def __init__(
        self,
        folder: Path,
        backend: str,
        batches: Sequence[int],
        loader: type[RandomLoader] = RandomLoader,
        **options: Any,
    ) -> None:
        started = time.perf_counter()
        register_model_loader("octomoe_random")(loader)
        self.llm = LLM(
            str(folder),
            moe_backend=backend,
            load_format="octomoe_random",
            skip_tokenizer_init=True,
            language_model_only=True,
            enable_prefix_caching=False,
            max_model_len=PREFILL[1] + 1,
            max_num_seqs=max(*batches, PREFILL[0]),
            max_num_batched_tokens=PREFILL[0] * PREFILL[1],
            compilation_config={"cudagraph_capture_sizes": sorted(set(batches))},
            kernel_config={"enable_jit_warmup": False},
            **options,
        )
        self._generator = torch.Generator().manual_seed(0)
        self._requests = itertools.count()
        for batch in batches:  # Whatever compiles at its first use is part of starting.
            self.submit(batch, _PROMPT_TOKENS, 2)
            self.finish()
        self.prefill_ms()
        self.start_s = time.perf_counter() - started

    def submit(self, count: int, prompt_tokens: int, new_tokens: int) -> None:
        engine = self.llm.llm_engine
        sampling = SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            # A server builds each step's outputs in another process, where they delay no step.
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        size, words = (count, prompt_tokens), engine.model_config.get_vocab_size()
        for prompt in torch.randint(words, size, generator=self._generator).tolist():
            engine.add_request(str(next(self._requests)), {"prompt_token_ids": prompt}, sampling)

    def finish(self) -> None:
        while self.llm.llm_engine.has_unfinished_requests():
            self.llm.llm_engine.step()

    def prefill_ms(self) -> float:
        self.submit(*PREFILL, 1)
        started = time.perf_counter()
        self.finish()
        return (time.perf_counter() - started) * 1e3

    def decode_ms(self, batch: int, steps: int = TIMED_STEPS) -> float:
        """The mean of steps in which the whole batch decodes."""
        settling = _SETTLING_STEPS + batch * _PROMPT_TOKENS // (PREFILL[0] * PREFILL[1])
        self.submit(batch, _PROMPT_TOKENS, steps + 2 * settling)
        times = []
        for _ in range(settling + steps):
            self.llm.llm_engine.step()
            times.append(time.perf_counter())
        self.finish()
        return (times[-1] - times[settling - 1]) * 1e3 / steps

    def measure(self, batches: Sequence[int]) -> Figures:
        return Figures(
            self.llm.apply_model(kernels)[0],
            {
                str(batch): statistics.median(self.decode_ms(batch) for _ in range(_ROUNDS))
                for batch in batches
            },
            statistics.median(self.prefill_ms() for _ in range(2 * _ROUNDS)),
            self.start_s,
            self.llm.collective_rpc(_kv_cache_bytes)[0],
        )


def _kv_cache_bytes(worker: Any) -> int:
    return int(worker.cache_config.kv_cache_memory_bytes or worker.available_kv_cache_memory_bytes)


def moe_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def kernels(model: torch.nn.Module) -> dict[str, int]:
    return dict(collections.Counter(map(kernel_of, moe_layers(model))))


def main(folder: str, backend: str, result: str, options: str, *sizes: str) -> None:
    batches = [int(size) for size in sizes]
    engine = Engine(Path(folder), backend, batches, **json.loads(options))
    Path(result).touch()
    if sys.stdin.readline():
        figures = dataclasses.asdict(engine.measure(batches))
        Path(result).write_text(json.dumps(figures), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
