"""Runs every Python block and every `octomoe` command of the manual, a page at a time.

Each checkpoint that a page names is a tiny one, in a folder of that name. Without a GPU, the CPU
takes its place.
"""

import functools
import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers

import octomoe as om
from models import EXPERTS, HIDDEN, make_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
#: Blocks in these hold nothing to run.
DATA_LANGUAGES = ("text", "json", "cmake")
CHECKPOINT = re.compile(r"(?:Qwen|ibm-granite|openai|deepseek-ai|path/to)/[\w.-]+")
ON_THE_CPU = {'="cuda"': '="cpu"', ".cuda()": ".cpu()", '"nccl"': '"gloo"'}


class Snippet(NamedTuple):
    line: int
    text: str
    is_python: bool


def snippets(page):
    manual = page.read_text()
    for block in FENCE.finditer(manual):
        language, body = block.groups()
        line = manual.count("\n", 0, block.start(2))
        if language == "python":
            yield Snippet(line, body, is_python=True)
        elif language == "sh":
            for command in body.replace("\\\n", "").splitlines():
                if found := re.match(r"\s*(?:\w+=\S* +)*(?:\S*/)?(octomoe(?: .*)?)$", command):
                    yield Snippet(line, found[1], is_python=False)


def is_large(snippet):
    """Whether it times a whole engine, or full-size layers."""
    is_named = CHECKPOINT.search(snippet.text) and "--engine" not in snippet.text
    return re.match("octomoe (tune|bench)", snippet.text) and not is_named


def assumed_names(page, device):
    """What a page's snippets take for granted."""
    names = {
        "om": om,
        "name": "path/to/checkpoint",
        "x": torch.randn(3, HIDDEN, device=device).bfloat16(),
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
    }
    if page.name == "api.md":
        for name, shape in {"w13": (256, HIDDEN), "w2": (HIDDEN, 128)}.items():
            weight = om.quantize(torch.randn(16, *shape, device=device))
            names |= {name: weight.data, f"{name}_scale": weight.scale}
        logits = torch.randn(3, 16, device=device)
        return names | {"bias": logits[0], "logits": logits}
    by_page = {
        "README.md": lambda: {"model": make_model("qwen3_moe")},
        "distributed.md": lambda: {"dist": dist, "num_experts": EXPERTS},
        "hybrid.md": lambda: {"counts": torch.arange(EXPERTS)},
    }
    return names | by_page.get(page.name, dict)()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model = make_model("qwen3_moe", num_hidden_layers=6).bfloat16()
    model.generation_config.max_new_tokens = 2
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def run(checkpoint, octomoe, monkeypatch):
    """Runs snippets in an empty folder, off the network, as the only rank."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    start = functools.partial(dist.init_process_group, **alone)
    monkeypatch.setattr(dist, "init_process_group", start)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def command(*arguments):
        status, output = octomoe(*arguments)
        assert not status, f"octomoe {shlex.join(arguments)}: {status}\n{output.err}"

    def provide(folder):
        if "FP8" in folder.name:
            folder.parent.mkdir(exist_ok=True)
            command("quantize", str(checkpoint), str(folder))
        else:
            shutil.copytree(checkpoint, folder)

    def run(page, chosen):
        names = assumed_names(page, device)
        named = CHECKPOINT.findall("\n".join([names["name"], *(each.text for each in chosen)]))
        for name in set(named):
            provide(Path(name))
        for line, text, is_python in chosen:
            if not is_python:
                command(*shlex.split(text, comments=True)[1:])
                continue
            for theirs, ours in ON_THE_CPU.items() if device == "cpu" else ():
                text = text.replace(theirs, ours)
            exec(compile("\n" * line + text, page, "exec"), names)

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_of(PAGES)
def test_no_block_is_overlooked(page):
    blocks = FENCE.findall(manual := page.read_text())
    assert 2 * len(blocks) == manual.count("```")
    assert {language for language, _ in blocks} <= {"python", "sh", *DATA_LANGUAGES}
    shell = re.sub("#.*", "", "".join(body for language, body in blocks if language == "sh"))
    commands = re.findall(r"\boctomoe (?:run|bench|tune|quantize|info)\b", shell)
    assert len(commands) <= sum(not snippet.is_python for snippet in snippets(page))


@each_of([page for page in PAGES if "-->\n|" in page.read_text()])
def test_the_tables_are_those_of_the_results_files(page):
    with_tables = runpy.run_path(str(ROOT / "docs/tables.py"))["with_tables"]
    manual = page.read_text()
    without = re.sub(r"(?<=-->\n)(\|.*\n)+", "", manual)
    assert without != manual
    assert with_tables(without) == manual


@each_of(PAGES)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@each_of([page for page in PAGES if not all(map(is_large, snippets(page)))])
def test_the_page_runs(page, run):
    run(page, [snippet for snippet in snippets(page) if not is_large(snippet)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "snippet"),
    [
        pytest.param(page, snippet, id=f"{page.name}-{snippet.line}")
        for page in PAGES
        for snippet in filter(is_large, snippets(page))
    ],
)
def test_the_large_command_runs(page, snippet, run, request):
    if "--device cpu" not in snippet.text:
        request.getfixturevalue("cuda")
    if "--engine" in snippet.text:
        pytest.importorskip("vllm")
    brief = shlex.join([*shlex.split(snippet.text, comments=True), "--tokens", "1"])
    run(page, [snippet._replace(text=brief)])
