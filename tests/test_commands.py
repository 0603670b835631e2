"""The command line and the benchmarks."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch

from kvboost_triton import ops
from kvboost_triton.cli import main
from tests import tiny


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("llama", max_position_embeddings=4096).save_pretrained(path)
    tiny.TOKENIZER.save_pretrained(path)
    return str(path)


@pytest.mark.parametrize("flags", [["--max-cache-bytes", "4e6"], ["--speculate", "--draft-k", "2", "--no-cuda-graphs"]])
def test_generate(flags, folder, llama, capsys):
    assert main(["generate", "--raw", "text", "--model", folder, "--max-new-tokens", "9", *flags]) == 0
    expected = tiny.hf_generate(llama, tiny.TOKENIZER.encode("text"), 9)
    assert capsys.readouterr().out == tiny.TOKENIZER.decode(expected, skip_special_tokens=True) + "\n"


def test_a_bad_flag_is_one_line(capsys):
    assert main(["generate", "text", "--top-p", "high"]) == 1
    assert (
        capsys.readouterr().err
        == "kvboost-triton: top_p must be a finite number at least 0 and at most 1, not 'high'\n"
    )


def _demo(capsys, *arguments):
    assert main(["demo", *arguments]) == 0
    output = capsys.readouterr().out
    rows = [line.replace("│", " ").split() for line in output.split("\n") if line.startswith("│")]
    return output, [(int(row[2].rstrip("%")), row[-1]) for row in rows]


def test_demo(folder, capsys):
    _, rows = _demo(capsys, "chat", "--model", folder, "--recompute-ratio", "1")
    assert [(reused > 90, same) for reused, same in rows] == [(False, "yes")] + [(True, "yes")] * 7
    output, rows = _demo(capsys, "--model", folder)
    assert [reused > 60 for reused, _ in rows] == [False] + [True] * 13
    assert re.search(r"exact: [1-9]\d* +moved: [1-9]\d* +repaired: [1-9]\d* +new: [1-9]", output)


@pytest.mark.parametrize("name", ["code", "few-shot", "system-prompt"])
def test_a_demo_by_name(name, folder, capsys):
    assert [reused > 50 for reused, _ in _demo(capsys, name, "--model", folder)[1]] == [False] + [True] * 5


@tiny.needs_triton
def test_doctor():
    output = subprocess.check_output([sys.executable, "-m", "kvboost_triton", "doctor"], text=True)
    assert all(word in output for word in ("device", "transformers", "backend", "decode attention", "paged gather"))
    assert " ok " in output
    assert "FAILED" not in output


@pytest.mark.parametrize(
    "name",
    [
        "kernels",
        "ttft",
        "quality",
        "tiers",
        "eviction",
        "awq",
        "streaming",
        "host",
        "speculation",
        "workloads",
        "server",
    ],
)
def test_benchmarks_run(name, folder, tmp_path):
    small = {
        "awq": ["--rounds", "1", "--shapes", "SmolLM2-135M", "--rows", "1", "300"],
        "streaming": ["--shape", "Qwen2.5-3B", "--budget", "2.4", "--context", "64"],
        "tiers": ["--rounds", "1", "--model", folder, "--files", "30"],
        "host": ["--rounds", "2", "--cached", "2000"],
        "speculation": ["--rounds", "1", "--model", folder, "--tokens", "8"],
        "workloads": ["--model", folder, "--scenarios", "few-shot", "--clients", "4", "--tokens", "2"],
        "server": ["--requests", "60", "--clients", "8", "--num-blocks", "100"],
        "eviction": ["--requests", "300"],
        "kernels": ["--rounds", "1", "--shapes", "SmolLM2-135M", "--keys", "64"],
        "ttft": ["--rounds", "1", "--model", folder, "--cached", "200", "--shuffled", "400"],
        "quality": ["--model", folder, "--cases", "4", "--ratios", "0.2", "--workloads", "two-hop", "continuation"],
    }
    pytest.importorskip({"quality": "matplotlib", "streaming": "triton", "server": "openai"}.get(name, "torch"))
    subprocess.check_call([sys.executable, "-m", "bench", name, "--out", tmp_path, *small[name]])
    report = json.loads((tmp_path / f"{name}.json").read_text())
    assert report["hardware"]
    assert len(report["rows"]) >= 4
    assert (tmp_path / f"{name}.png").exists() == (name in ("kernels", "ttft", "quality", "workloads"))
    if name == "server":
        found = {row["measure"]: row["value"] for row in report["rows"]}
        assert min(found["exact answers"], found["of which hung up"], found["evictions"]) > 0
        assert found["of which differ from the answer given alone"] == found["pages still held"] == 0
    if name == "workloads":
        computed = {row["peer"]: row["tokens computed"] for row in report["rows"] if row["as HF"] == "6/6"}
        assert computed["kvboost-triton"] <= computed["hand-kept cache"] < computed["plain HF"] / 4


def test_all_goes_on_after_a_failure_and_names_it(monkeypatch, tmp_path, capsys):
    from bench import __main__ as bench

    def run(command, **options):
        ran.append(command[3])
        if command[3] == "kernels":
            raise subprocess.CalledProcessError(1, command)

    ran = []
    monkeypatch.setattr(subprocess, "run", run)
    assert bench._run_all(tiny.DEVICE, tmp_path, None) == 1
    assert (ran, capsys.readouterr().err) == (list(bench.ALL), "not completed: kernels\n")


@tiny.needs_triton
def test_tuning_finds_the_cheapest_tile_and_rejects_a_wrong_one():
    from bench import kernels, models, tune
    from kvboost_triton.kernels import attention, tiles

    start = tiles.attention_tiles(86, 64, torch.float16)
    best, _ = tune.search(
        start.prefill, "prefill", lambda tile: 9 + abs(tile.keys - 16) + abs(tile.rows - 64) + tile.warps
    )
    assert best == start.prefill._replace(rows=64, keys=16, edge_keys=16, warps=4)
    case = kernels.Cases(ops.load("triton"), models.config_of("SmolLM2-135M"), tiny.DEVICE).attention(1, 16, 64)
    other = start._replace(prefill=best)
    assert tune.time_tiles(other, [case], lambda work: 2.0) == pytest.approx(2)
    broken = case._replace(ours=lambda: [case.ours()[0] + (attention.attention_tiles(86, 64, torch.half) == other)])
    assert tune.time_tiles(other, [broken], lambda work: 2.0) == math.inf
