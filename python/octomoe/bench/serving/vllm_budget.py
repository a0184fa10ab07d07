"""The process that starts vLLM in one of `budget.py`'s three ways, and times it.

Its arguments are those of `vllm.py`, with the way in the place of the back end.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from vllm import SamplingParams

from octomoe import _native
from octomoe._files import write_whole
from octomoe._subset import held_ids
from octomoe.bench.serving.budget import BUDGET, CPU_OFFLOAD, EXPERT_BYTES
from octomoe.bench.serving.runs import POLL_S
from octomoe.bench.serving.vllm import TIMED_STEPS, Engine, RandomLoader, kernels, moe_layers
from octomoe.hybrid import slices, use
from octomoe.hybrid.experts import Hybrid

#: A step may take a tenth of a second, so a figure gets no further round after this long.
_SECONDS, _ROUNDS = 3.0, 5
_READ_BYTES = 4 << 30
_LONG_PROMPT, _SHORT_PROMPT, _FORCED_TOKENS = 2048, 8, 16


def _rounds(measure: Callable[[], float]) -> float:
    end, times = time.perf_counter() + _SECONDS, [measure()]
    while len(times) < _ROUNDS and time.perf_counter() < end:
        times.append(measure())
    return statistics.median(times)


def _hybrids(model: torch.nn.Module) -> list[Hybrid]:
    return [layer.quant_method.experts(layer) for layer in moe_layers(model)]


def _noting_size(path: Path, gpu_bytes: int) -> type[RandomLoader]:
    class Loader(RandomLoader):
        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            offloads = [getattr(layer.quant_method, "offload", None) for layer in moe_layers(model)]
            if not offloads or not all(offloads):
                raise ValueError("octomoe has not taken every MoE layer, so no budget can hold.")
            size = sum(offload.stored_bytes() for offload in offloads if offload)
            if size <= gpu_bytes:
                raise ValueError(
                    f"OCTOMOE_GPU_BYTES is {gpu_bytes:,}, but to compare anything it must be under "
                    f"the experts' {size:,} bytes."
                )
            write_whole(path, json.dumps(size).encode())
            super().load_weights(model, model_config)

    return Loader


class _HostUse:
    """How much of the host's memory the tokens have needed, in the steps that it has watched."""

    def __init__(self, layers: list[Hybrid]) -> None:
        self._layers = layers
        self._chosen = self._on_host = self._bytes = self._tokens = 0.0

    def watch(self, measure: Callable[[], float]) -> float:
        """Experts move meanwhile, so it takes the mean of the placements before and after."""
        counts, placed = self._counts(), [self._on_the_host()]
        result = measure()
        placed.append(self._on_the_host())
        for index, (before, after) in enumerate(zip(counts, self._counts(), strict=True)):
            uses = after - before
            on_host = statistics.fmean(int(uses[ids[index]].sum()) for ids in placed)
            self._chosen += int(uses[:-1].sum())
            self._on_host += on_host
            self._bytes += on_host * slices.expert_bytes(self._layers[index].cpu_experts)
            self._tokens += int(uses[-1]) / len(counts)
        return result

    def _counts(self) -> list[torch.Tensor]:
        torch.cuda.synchronize()
        counts = [use.counts_of(layer.cpu_experts) for layer in self._layers]
        return [own.clone() for own in counts if own is not None]

    def _on_the_host(self) -> list[list[int]]:
        return [held_ids(layer.cpu_experts) for layer in self._layers]

    def figures(self) -> dict[str, float]:
        threads, step_bytes = self._layers[0].threads or 1, self._bytes / self._tokens
        return {
            "threads": threads,
            "share": self._on_host / self._chosen,
            "step_bytes": step_bytes,
            "read_ms": step_bytes / self._bytes_per_ms(threads),
        }

    def _bytes_per_ms(self, threads: int) -> float:
        """The best of some plain reads of the weights themselves."""
        buffers, size = [], 0
        for layer in self._layers:
            buffers.append(layer.cpu_experts.down.data.flatten().view(torch.uint8))
            if (size := size + len(buffers[-1])) >= _READ_BYTES:
                break

        def read_ms() -> float:
            started = time.perf_counter()
            for buffer in buffers:
                _native.read_probe(buffer)
            return (time.perf_counter() - started) * 1e3

        torch.set_num_threads(threads)
        return size / min(read_ms() for _ in range(_ROUNDS))


def _logprobs(engine: Engine, sequences: int) -> dict[str, list[float]]:
    """Of the same random tokens in every run: a long prompt's, and others that are forced."""
    generator = torch.Generator().manual_seed(1)
    words = engine.llm.llm_engine.model_config.get_vocab_size()

    def generate(count: int, length: int, options: Callable[[list[int]], Any]) -> Any:
        prompts = torch.randint(words, (count, length), generator=generator).tolist()
        sampling = [
            SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options(p))
            for p in prompts
        ]
        given = [{"prompt_token_ids": prompt} for prompt in prompts]
        return engine.llm.generate(given, sampling, use_tqdm=False)

    (long,) = generate(1, _LONG_PROMPT, lambda _: {"max_tokens": 1, "prompt_logprobs": 0})
    forced = {"max_tokens": _FORCED_TOKENS, "logprobs": 0}
    short = generate(sequences, _SHORT_PROMPT, lambda p: forced | {"allowed_token_ids": p[:1]})
    prefill = zip(long.prompt_token_ids[1:], long.prompt_logprobs[1:], strict=True)
    decode = [
        pair
        for (answer,) in (each.outputs for each in short)
        for pair in zip(answer.token_ids[1:], answer.logprobs[1:], strict=True)
    ]
    return {
        phase: [scores[token].logprob for token, scores in pairs]
        for phase, pairs in (("prefill", prefill), ("decode", decode))
    }


def _weight_bytes(worker: Any) -> int:
    return int(worker.model_runner.model_memory_usage)


def _measure(engine: Engine, way: str, batches: Sequence[int]) -> dict[str, Any]:
    host = _HostUse(engine.llm.apply_model(_hybrids)[0]) if way == BUDGET else None

    def decode_ms(batch: int) -> float:
        steps = TIMED_STEPS // 2
        if host is None or batch > 1:
            return _rounds(lambda: engine.decode_ms(batch, steps))
        return _rounds(lambda: host.watch(lambda: engine.decode_ms(batch, steps)))

    return {
        "kernels": engine.llm.apply_model(kernels)[0],
        "decode_ms": {str(batch): decode_ms(batch) for batch in batches},
        "prefill_ms": _rounds(engine.prefill_ms),
        "gpu_weight_bytes": engine.llm.collective_rpc(_weight_bytes)[0],
        "gpu_memory_bytes": torch.cuda.mem_get_info()[1],
        "logprobs": None if way == CPU_OFFLOAD else _logprobs(engine, 2 * max(batches)),
        "host": host and host.figures(),
    }


def main(folder: str, way: str, result: str, given: str, *sizes: str) -> None:
    batches, options = [int(size) for size in sizes], json.loads(given)
    gpu_bytes, size_file = options.pop("gpu_bytes"), Path(folder, EXPERT_BYTES)
    if way == BUDGET:
        options["loader"] = _noting_size(size_file, gpu_bytes)
    elif way == CPU_OFFLOAD:
        while not size_file.exists():
            time.sleep(POLL_S)
        options["cpu_offload_gb"] = (json.loads(size_file.read_bytes()) - gpu_bytes) / 2**30
        options["cpu_offload_params"] = {"experts"}
    engine = Engine(Path(folder), "auto" if way == CPU_OFFLOAD else "octomoe", batches, **options)
    Path(result).touch()
    if sys.stdin.readline():
        Path(result).write_text(json.dumps(_measure(engine, way, batches)), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
