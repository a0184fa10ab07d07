"""Generates with vLLM, and writes each token and its log-probability.

Its arguments are a checkpoint, a JSON file to write, and vLLM's options as JSON.
"""

import json
import sys
from pathlib import Path

PROMPT = [1, 17, 40, 5, 88, 23, 9, 61]

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    folder, result, options = sys.argv[1:]
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=64,
        kv_cache_memory_bytes=1 << 24,
        gpu_memory_utilization=0.1,
        kernel_config={"enable_jit_warmup": False},  # It cannot warm Triton's interpreter.
        **json.loads(options),
    )
    sampling = SamplingParams(temperature=0, max_tokens=6, logprobs=0, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, sampling)[0].outputs
    chosen = [
        (token, each[token].logprob)
        for token, each in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    Path(result).write_text(json.dumps(chosen))
