"""`octomoe bench --engine`, but for the engine itself, which tests/engines starts."""

import json
import sys

import pytest
import torch
from rich.console import Console

from octomoe.bench.serving import budget, comparison
from octomoe.bench.serving.comparison import Comparison, Figures, write_model
from octomoe.checkpoint.files import Files
from octomoe.checkpoint.storage import Storage
from octomoe.cli.serving import budget_table, table

TEXT = {"num_hidden_layers": 3, "layer_types": ["a", "b", "c"], "eos_token_id": [1, 2, 3]}


def written(tmp_path, config, layers, format=None):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (folder := tmp_path / "cut").mkdir()
    write_model(Files(str(tmp_path)), layers, folder, format)
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("nest", [dict, lambda text: {"text_config": text}])
def test_layers_cuts_what_is_listed_by_layer(tmp_path, nest):
    config = nest(TEXT) | {"auto_map": {"AutoModel": "its.OwnCode"}}
    cut = TEXT | {"num_hidden_layers": 2, "layer_types": ["a", "b"]}
    assert written(tmp_path, config, 2) == nest(cut)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_format_is_that_of_the_routed_experts_alone(tmp_path, format):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    written(tmp_path, TEXT, None, format)
    storage = Storage(Files(tmp_path / "cut"))
    assert storage.declared().format == format
    for other in ("mlp.shared_experts.up_proj", "mlp.gate", "self_attn.q_proj"):
        assert storage.declared(f"model.layers.0.{other}").format == "bf16"


#: In the engine's place: it counts the engines that have started by the time that it measures.
WORKER = """
import json, pathlib, sys
folder, backend, result = pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
if sys.argv[5] == "13" and backend == "auto":
    sys.exit("out of memory")
result.touch()
if sys.stdin.readline():
    started = {backend: len(list(folder.glob("*/figures.json")))}
    figures = dict(kernels=started, decode_ms={}, prefill_ms=1, start_s=2, kv_cache_bytes=3)
    result.write_text(json.dumps(figures))
"""


@pytest.mark.parametrize("quick", [False, True])
def test_the_engines_start_in_turn_or_together(tmp_path, monkeypatch, quick):
    monkeypatch.setattr(comparison, "_WORKER", (sys.executable, "-c", WORKER))
    (tmp_path / "config.json").write_text(json.dumps(TEXT))
    result = comparison.compare(Files(tmp_path), None, [1], {}, print, quick=quick)
    assert (result.octomoe.kernels, result.engine.kernels) == ({"octomoe": 1 + quick}, {"auto": 2})
    assert result.engine.start_s == (None if quick else 2)
    assert table(result).row_count == (2 if quick else 4)
    with pytest.raises(ValueError, match=r"(?s)--moe-backend auto.*out of memory"):
        comparison.compare(Files(tmp_path), None, [13], {}, print, quick=quick)


@pytest.mark.parametrize("layers", [0, 4])
def test_layers_must_be_the_models(tmp_path, layers):
    with pytest.raises(ValueError, match=f"layers is {layers}, but must be from 1 to the 3"):
        written(tmp_path, TEXT, layers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--engine", "other"], "engine is 'other', but must be vllm"),
        (["--engine", "vllm"], "--engine needs a model"),
        (["model", "--engine", "vllm", "--tokens", "5000"], "each is at most 4096"),
        (["model", "--engine", "vllm", "--format", "fp8"], "with --engine must be one of int4"),
        (["--layers", "2"], "--engine"),
    ],
)
def test_bad_arguments(octomoe, arguments, message):
    assert message in octomoe("bench", *arguments)[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_needs_a_gpu(octomoe, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TEXT))
    assert "--engine needs a GPU" in octomoe("bench", str(tmp_path), "--engine", "vllm")[0]


def test_the_table_shows_gains_and_losses():
    own = Figures({"TritonExperts": 2}, {"1": 4.0, "64": 10.0}, 100.0, 50.0, 2**30)
    ours = Figures({"octomoe": 2}, {"1": 3.0, "64": 11.0}, 80.0, 50.0, 2**31)
    console = Console(width=130, record=True)
    console.print(table(Comparison({"gpu": "H100"}, "model", None, own, ours)))
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert "decode step, batch 1, ms 4.00 3.00 -25.0%" in lines
    assert "decode step, batch 64, ms 10.00 11.00 +10.0%" in lines
    assert "KV cache, GiB 1.00 2.00 +100.0%" in lines


#: In the engine's place, under a budget. Its GPU's memory is its largest batch size.
BUDGET_WORKER = """
import json, os, pathlib, sys
folder, way, result = pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
assert os.environ["OCTOMOE_GPU_BYTES"] == ("16" if way == "budget" else "")
(folder / "expert_bytes.json").write_text("60")
result.touch()
sys.stdin.readline()
ms = {"all_gpu": 4, "budget": 20, "cpu_offload": 70}[way]
result.write_text(json.dumps(dict(
    kernels={way: 2}, decode_ms=dict.fromkeys(sys.argv[5:], ms), prefill_ms=9, gpu_weight_bytes=20,
    gpu_memory_bytes=int(sys.argv[-1]), logprobs={"decode": [-1, -3 - 0.04 * (way == "budget")]},
    host=dict(threads=8, share=0.75, step_bytes=5, read_ms=12),
)))
"""


@pytest.mark.parametrize(("gpu_memory", "fits"), [(80, True), (24, False)])
def test_a_budget_is_compared_with_what_fits(tmp_path, monkeypatch, gpu_memory, fits):
    monkeypatch.setattr(budget, "_WORKER", (sys.executable, "-c", BUDGET_WORKER))
    monkeypatch.setenv("OCTOMOE_GPU_BYTES", "16")
    (tmp_path / "config.json").write_text(json.dumps(TEXT))
    result = budget.compare(Files(tmp_path), None, [gpu_memory], {}, print, gpu_bytes=16)
    console = Console(width=130, record=True)
    console.print(budget_table(result))
    lines = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert (
        f"decode step, batch 1, ms {'4.00' if fits else 'does not fit'} 20.00 70.00 3.50x" in lines
    )
    assert ("step over that plus all-GPU's 1.25x" in lines) == fits
    assert ("log-probabilities' error, decode 2.0%" in lines) == fits
    assert json.loads(result.to_json())["expert_bytes"] == 60
