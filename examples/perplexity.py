"""Prints the size, speed and quality of a trained model with its experts in each format.

    python examples/perplexity.py [--formats int4 nvfp4] [--plain] [--windows 20] [--device cpu]

It downloads IBM's Granite 3.1 1B-A400M (2.7 GB), and needs transformers and accelerate. The text
is the Python Language Reference, by the Python Software Foundation, as `pydoc` ships it. Each
window of it is 1,024 tokens, whose logits with BF16 experts are kept in 100 MB.
"""

import argparse
import math
import statistics
import time
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics

import torch
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import octomoe as om
from octomoe.bench.machine import describe, select_device

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW_TOKENS, PROMPT_TOKENS, NEW_TOKENS, TURNS = 1024, 256, 32, 3
FORMATS = ("bf16", "fp8", "int8", "int4", "int4+zeros", "mxfp4", "nvfp4")


def plainly_rounded(matrix: torch.Tensor, format: str, zero_points: bool) -> torch.Tensor:
    """By compressed-tensors, from each group's extremes, in groups as large as ours."""
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    preset = ("W4A16_ASYM" if zero_points else "W4A16") if format == "int4" else f"{format}A16"
    size = 16 if format == "nvfp4" else 32
    rule = preset_name_to_scheme(preset, []).weights.model_copy(update={"group_size": size})
    least, most = matrix.unflatten(1, (-1, size)).aminmax(dim=2)
    overall = generate_gparam(least.min(), most.max()) if format == "nvfp4" else None
    return fake_quantize(matrix, *calculate_qparams(least, most, rule, overall), rule, overall)


def load(name: str, plain: bool, device: torch.device) -> PreTrainedModel:
    format, _, zeros = name.partition("+")
    options = {} if plain else {"format": format, "zero_points": bool(zeros)}
    model = om.integrations.transformers.from_pretrained(MODEL, device_map=device, **options)
    for layer in model.model.layers if plain else ():
        experts = layer.block_sparse_moe.experts.experts
        for gate, up, down in zip(*(w.data for w in (*experts.gate_up, experts.down)), strict=True):
            gate[:], up[:] = plainly_rounded(torch.cat((gate, up)), format, bool(zeros)).chunk(2)
            down[:] = plainly_rounded(down, format, bool(zeros))
    return model


def logits_of(model: PreTrainedModel, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    """With all but the experts in FP32, so that only their rounding counts."""
    for ids in windows:
        yield model.float()(ids[None], use_cache=False).logits[0, :-1].half()


def quality(
    logits: Iterable[torch.Tensor], exact: list[torch.Tensor], windows: torch.Tensor
) -> str:
    """The perplexity, and the KL divergence from the exact logits in nats a token."""
    loss = divergence = 0.0
    for own, target, ids in zip(logits, exact, windows, strict=True):
        log_q, log_p = own.float().log_softmax(1), target.float().log_softmax(1)
        loss += nll_loss(log_q, ids[1:]).item()
        divergence += kl_div(log_q, log_p, reduction="batchmean", log_target=True).item()
    return f"  {math.exp(loss / len(windows)):10.3f}  {divergence / len(windows):6.4f}"


def tokens_per_second(model: PreTrainedModel, prompt: torch.Tensor) -> tuple[float, float]:
    """In prefill and in decode, at a batch of one."""

    def seconds(ids: torch.Tensor, tokens: int) -> float:
        times = []
        for _ in range(1 + TURNS):  # The first only warms up.
            start = time.perf_counter()
            model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False).cpu()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return prompt.numel() / seconds(prompt, 1), NEW_TOKENS / seconds(prompt[:, -1:], NEW_TOKENS)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    choices = ("transformers", *FORMATS)
    parser.add_argument("--formats", nargs="+", choices=choices, default=choices)
    parser.add_argument("--plain", action="store_true", help="also compressed-tensors' rounding")
    parser.add_argument("--windows", type=int, choices=range(81), metavar="N", default=20)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    device = select_device(arguments.device)
    ids = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()), return_tensors="pt")
    text = ids.input_ids.to(device)
    windows = text[0, : arguments.windows * WINDOW_TOKENS].view(-1, WINDOW_TOKENS)

    print(f"{MODEL} on {describe(device)['device']}; {windows.numel():,} tokens")
    exact = list(logits_of(load("bf16", False, device), windows)) if len(windows) else []
    print("format            MB  prefill/s  decode/s  perplexity      KL       plain      KL")
    for name in arguments.formats:
        if is_own := name == "transformers":
            model = AutoModelForCausalLM.from_pretrained(MODEL, device_map=device)
        else:
            model = load(name, False, device)
        prefill, decode = tokens_per_second(model, text[:, :PROMPT_TOKENS])
        megabytes = model.get_memory_footprint() / 1e6
        row = f"{name:12}  {megabytes:6,.0f}  {prefill:9,.0f}  {decode:8.1f}"
        if exact and not is_own:
            row += quality(exact if name == "bf16" else logits_of(model, windows), exact, windows)
        del model
        if exact and arguments.plain and "4" in name:
            row += quality(logits_of(load(name, True, device), windows), exact, windows)
        print(row, flush=True)


if __name__ == "__main__":
    main()
