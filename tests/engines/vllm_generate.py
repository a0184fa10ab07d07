"""Has vLLM read and continue some prompts, and saves its log-probabilities at every position.

Its arguments are a checkpoint, a value for `--moe-backend`, and the file to write. The tokens are
forced, so that two runs can be compared at every step.
"""

import sys

import torch

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 16, 24, 8
VOCABULARY = 96


def table(positions):
    return torch.tensor([[each[word].logprob for word in range(VOCABULARY)] for each in positions])


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    folder, backend, result = sys.argv[1:]
    llm = LLM(
        folder,
        moe_backend=backend,
        skip_tokenizer_init=True,
        dtype="bfloat16",
        max_model_len=64,
        max_num_seqs=PROMPTS,
        max_num_batched_tokens=PROMPTS * PROMPT_TOKENS,
        max_logprobs=VOCABULARY,
        kv_cache_memory_bytes=1 << 26,
        gpu_memory_utilization=0.02,
        kernel_config={"enable_jit_warmup": False},
    )
    torch.manual_seed(0)
    prompts = torch.randint(VOCABULARY, (PROMPTS, PROMPT_TOKENS)).tolist()
    options = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY, "detokenize": False}
    sampling = [  # Some end early, and so the later batches are padded to a graph's size.
        SamplingParams(
            max_tokens=NEW_TOKENS + index, allowed_token_ids=prompt[:1], ignore_eos=True, **options
        )
        for index, prompt in enumerate(prompts)
    ]
    answers = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling)
    prefill = torch.cat([table(answer.prompt_logprobs[1:]) for answer in answers])
    decode = torch.cat([table(answer.outputs[0].logprobs[1:]) for answer in answers])
    torch.save({"prefill": prefill, "decode": decode}, result)
