"""Times transformers' `generate` with its own grouped GEMMs and with octomoe.

    python examples/generate.py [--layers 4] [--batch 1 32] [--device cpu]

The model has Qwen3-30B-A3B's shape and random weights, so nothing is downloaded.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3MoeConfig

import octomoe as om
from octomoe.bench.machine import describe, select_device

PROMPT_TOKENS = 128
NEW_TOKENS = 64
TURNS = 3


def random_model(layers: int, device: torch.device) -> PreTrainedModel:
    config = Qwen3MoeConfig(
        num_hidden_layers=layers,
        hidden_size=2048,
        head_dim=128,
        num_attention_heads=32,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def tokens_per_second(model: PreTrainedModel, implementation: str, prompts: torch.Tensor) -> float:
    model.set_experts_implementation(implementation)
    start = time.perf_counter()
    result = model.generate(prompts, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
    return (result.numel() - prompts.numel()) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layers", type=int, choices=range(1, 49), metavar="N", default=4)
    parser.add_argument(
        "--batch", type=int, nargs="+", choices=range(1, 1025), metavar="N", default=[1, 32]
    )
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device = select_device(arguments.device)

    om.integrations.transformers.register()
    model = random_model(arguments.layers, device)
    print(f"{arguments.layers} layers in BF16 on {describe(device)['device']}; tokens per second")
    print("batch  grouped_mm     octomoe")
    for batch in arguments.batch:
        prompts = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=device)
        turns = [
            [tokens_per_second(model, name, prompts) for name in ("grouped_mm", "octomoe")]
            for _ in range(1 + TURNS)  # The first only warms up.
        ]
        theirs, ours = map(statistics.median, zip(*turns[1:], strict=True))
        print(f"{batch:5}  {theirs:10,.0f}  {ours:10,.0f}")


if __name__ == "__main__":
    main()
