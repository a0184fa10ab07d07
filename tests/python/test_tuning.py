"""Tuning files, the search, and what their choices do."""

import dataclasses
import itertools
import json
import re

import pytest
import torch

from cases import assert_right, make_case
from conftest import Backend
from octomoe import _tuning
from octomoe._tuning import CHOICES, Entry
from octomoe.bench.search import choose

VERSION_1 = """{"format": "octomoe-tuning", "version": 1, "entries": [
 {"tokens": 1, "top_k": 2},
 {"tokens": 64, "top_k": 2, "decode": false,
  "pair_blocks": true, "sort_x": false, "keep_in_l2": true}
]}"""
ENTRIES = (Entry(1, 2), Entry(64, 2, False, True, False, True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tmp_path, encoding):
    (tmp_path / "f").write_text(VERSION_1, encoding=encoding, newline="\r\n")
    assert _tuning.load(tmp_path / "f") == ENTRIES


def test_saving_replaces_only_the_same_batch(tmp_path):
    _tuning.save(tmp_path / "f", ENTRIES)
    assert json.loads((tmp_path / "f").read_text()) == json.loads(VERSION_1)
    _tuning.save(tmp_path / "f", [Entry(64, 8), Entry(1, 2, True)])
    assert _tuning.load(tmp_path / "f") == (Entry(1, 2, True), ENTRIES[1], Entry(64, 8))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("]}", "", "line 5"),
        (VERSION_1, "[]", "must be a JSON object"),
        ("tuning", "bench", "format is 'octomoe-tuning'"),
        ('"version": 1', '"version": 2', "version is 2"),
        ("entries", "rows", "entries is None"),
        ("sort_x", "sortx", "entries[1] is"),
        ('"tokens": 1,', "", "must have tokens"),
        ("64", '"64"', "entries[1].tokens is '64'"),
        ("64", "0", "entries[1].tokens is 0"),
        ("2}", "65}", "entries[0].top_k is 65"),
        ("false", "0", "entries[1].decode is 0"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(tmp_path, old, new, cause):
    path, text = tmp_path / "damaged.json", VERSION_1.replace(old, new)
    path.write_text(text)
    with pytest.raises(ValueError, match=r"damaged\.json.*" + re.escape(cause)):
        _tuning.save(path, [Entry(1, 1)])
    assert path.read_text() == text


def test_the_file_name_is_part_of_the_format():
    key = _tuning.Key(256, 32, 7168, 2048, "fp8", "NVIDIA H100 80GB/HBM3")
    assert key.file_name() == "E32of256-H7168-I2048-fp8-NVIDIA_H100_80GB_HBM3.json"


def test_a_missing_folder_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTOMOE_TUNING_DIR", str(tmp_path / "typo"))
    with pytest.raises(ValueError, match=r"OCTOMOE_TUNING_DIR is .*typo"):
        _tuning.folder()


PAIRED, DECODE = Entry(8, 2, False, True, False, False, False), Entry(8, 2, True)


@pytest.mark.parametrize(
    ("untuned_decodes", "times", "expected"),
    [
        (False, {PAIRED: 90}, PAIRED),
        (False, {PAIRED: 99.5}, Entry(8, 2)),
        (False, {DECODE: 100.5}, DECODE),
        (True, {PAIRED: 98.5}, Entry(8, 2)),
        (True, {PAIRED: 96}, PAIRED),
    ],
)
def test_the_search_ignores_noise_and_prefers_accuracy(untuned_decodes, times, expected):
    times = {Entry(8, 2): 100} | times
    outcome = choose(Entry(8, 2), untuned_decodes, lambda entry: times.get(entry, 200))
    assert outcome == (expected, 100, times[expected])


@pytest.mark.parametrize("tokens", [1, 70, 900])
@pytest.mark.parametrize("choices", list(itertools.product([False, True], repeat=4)), ids=str)
def test_every_choice_is_right(cuda, choices, tokens):
    case = make_case(Backend(cuda, "auto"), tokens=tokens, hidden=1280, intermediate=384, total=5)
    case.experts = case.experts._with_tuning(Entry(1, 2, False, *choices))
    assert case.a8
    assert case.experts.explain(tokens, 2).choices == tuple(
        itertools.compress(CHOICES[1:], choices)
    )
    assert_right(case)


def test_the_nearest_entry_wins_but_never_over_precision(cuda, monkeypatch, tmp_path):
    experts = make_case(Backend(cuda, "auto")).experts
    entries = [Entry(1, 2, decode=False), Entry(100, 2, decode=True), Entry(50, 3, decode=True)]
    _tuning.save(tmp_path / experts._tuning_key().file_name(), entries)
    monkeypatch.setenv("OCTOMOE_TUNING_DIR", str(tmp_path))

    tuned = dataclasses.replace(experts)
    kernels = [tuned.explain(tokens, 2).kernel for tokens in (1, 50, 51, 999)]
    assert kernels == ["sm90_wgmma", "sm90_wgmma", "decode_mma", "decode_mma"]
    assert tuned.explain(1, 2).reason == "as tuned"
    assert tuned.explain(99, 4) == experts.explain(99, 4)
    assert dataclasses.replace(experts, precision="a16").explain(1, 2).precision == "a16"
    assert dataclasses.replace(experts, precision="a8").explain(100, 2).precision == "a8"


def test_the_cpu_has_no_choices():
    case = make_case(Backend("cpu", "auto"))
    expected = case.run()
    case.experts = case.experts._with_tuning(*ENTRIES)
    assert torch.equal(case.run(), expected)
