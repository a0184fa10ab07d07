"""The adapter beside FlashInfer's own references, and the solution inside FlashInfer-Bench."""

import inspect

import flashinfer_bench
import pytest
import torch
from flashinfer import fused_moe, tllm_enums
from flashinfer.trace.templates import moe as references
from flashinfer_bench.bench.utils import compute_error_stats
from flashinfer_bench.compile.builders.python_builder import PythonBuilder

from adapters import flashinfer_case
from cases import row_errors
from flashinfer_solution import check, pack
from octomoe.compat.flashinfer import trtllm_fp8_block_scale_moe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Method = tllm_enums.RoutingMethodType


def test_the_signatures_agree():
    def described(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert described(trtllm_fp8_block_scale_moe) == described(fused_moe.trtllm_fp8_block_scale_moe)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (Method.Default, "default"),
        (Method.Renormalize, "renormalize"),
        (Method.DeepSeekV3, "ds"),
        (Method.Llama4, "llama4"),
        (Method.RenormalizeNaive, "renormalize_naive"),
    ],
)
def test_against_its_reference(method, name):
    torch.manual_seed(0)
    top_k = 1 if method == Method.Llama4 else 4
    _, given = flashinfer_case(DEVICE, total=16, experts=8, first=4, top_k=top_k, tokens=9)
    given |= {"routing_method_type": method, "routed_scaling_factor": 1.0}
    if method == Method.DeepSeekV3:
        given |= {"routing_bias": torch.randn(16, device=DEVICE) / 8, "routed_scaling_factor": 2.5}
        given |= {"n_group": 4, "topk_group": 2}
    expected = getattr(references, f"_trtllm_fp8_block_scale_moe_{name}_routing_reference")(**given)
    assert expected.any()
    assert row_errors(trtllm_fp8_block_scale_moe(**given), expected.double()).max() < 0.01


def test_the_benchmark_builds_and_passes_the_solution(tmp_path, monkeypatch):
    """Its definition is published apart from the package, so this one has only the names."""
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path))
    solution = flashinfer_bench.Solution.model_validate(pack.solution())
    number = {"shape": None, "dtype": "float32"}
    definition = flashinfer_bench.Definition(
        name=solution.definition,
        op_type="moe",
        axes={},
        inputs=dict.fromkeys(inspect.signature(check.run).parameters, number),
        outputs={"output": number},
        reference="def run(): ...",
    )
    runnable = PythonBuilder().build(definition, solution)

    torch.manual_seed(0)
    inputs = check.random_tokens(40, DEVICE, 256) + check.random_weights(DEVICE, 256, 128)
    expected = references._trtllm_fp8_block_scale_moe_ds_routing_reference(
        *inputs, 8, 8, 4, 96, 2.5
    )
    assert expected.any()
    assert check.relative_error(check.reference(*inputs, 96, 2.5), expected) < 1e-3
    result = runnable(*inputs, 96, 2.5)
    contest = flashinfer_bench.BenchmarkConfig(atol=1.0, rtol=0.3, required_matched_ratio=0.9)
    *_, fails, share = compute_error_stats(result, expected, contest)
    assert not fails
    assert share == pytest.approx(check.matched(result, expected, check.CONTEST), abs=1e-4)
