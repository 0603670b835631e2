"""The command line and the benchmarks."""

import json
import re
import subprocess
import sys

import pytest

from kvboost_triton.cli import main
from tests import tiny


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("llama", max_position_embeddings=4096).save_pretrained(path)
    tiny.TOKENIZER.save_pretrained(path)
    return str(path)


def test_generate(folder, llama, capsys):
    assert (
        main(["generate", "--raw", "text", "--model", folder, "--max-new-tokens", "9", "--max-cache-bytes", "4e6"]) == 0
    )
    expected = tiny.hf_generate(llama, tiny.TOKENIZER.encode("text"), 9)
    assert capsys.readouterr().out == tiny.TOKENIZER.decode(expected, skip_special_tokens=True) + "\n"


def test_a_bad_flag_is_one_line(capsys):
    assert main(["generate", "text", "--top-p", "high"]) == 1
    assert (
        capsys.readouterr().err
        == "kvboost-triton: top_p must be a finite number at least 0 and at most 1, not 'high'\n"
    )


def test_demo(folder, capsys):
    assert main(["demo", "--model", folder]) == 0
    output = capsys.readouterr().out
    rows = [line.replace("│", " ").split() for line in output.split("\n") if line.startswith("│")]
    assert [row[-1] for row in rows[:4]] == ["yes"] * 4
    assert [int(row[2].rstrip("%")) > 90 for row in rows[:4]] == [False, True, True, True]
    assert [int(row[2].rstrip("%")) > 60 for row in rows[4:]] == [True] * 4
    assert re.search(r"exact: [1-9]\d* +moved: [1-9]\d* +repaired: [1-9]\d* +new: [1-9]", output)


@tiny.needs_triton
def test_doctor():
    output = subprocess.check_output([sys.executable, "-m", "kvboost_triton", "doctor"], text=True)
    assert all(word in output for word in ("device", "transformers", "backend", "decode attention", "paged gather"))
    assert " ok " in output
    assert "FAILED" not in output


@pytest.mark.parametrize("name", ["kernels", "ttft", "quality", "tiers", "eviction", "awq", "streaming"])
def test_benchmarks_run(name, folder, tmp_path):
    small = {
        "awq": ["--rounds", "1", "--shapes", "SmolLM2-135M", "--rows", "1", "300"],
        "streaming": ["--shape", "Qwen2.5-3B", "--budget", "2.4", "--context", "64"],
        "tiers": ["--rounds", "1", "--model", folder, "--files", "30"],
        "eviction": ["--requests", "300"],
        "kernels": ["--rounds", "1", "--shapes", "SmolLM2-135M", "--keys", "64"],
        "ttft": ["--rounds", "1", "--model", folder, "--cached", "200", "--shuffled", "400"],
        "quality": ["--model", folder, "--cases", "4", "--ratios", "0.2", "--workloads", "two-hop", "continuation"],
    }
    pytest.importorskip({"quality": "matplotlib", "streaming": "triton"}.get(name, "torch"))
    subprocess.check_call([sys.executable, "-m", "bench", name, "--out", tmp_path, *small[name]])
    report = json.loads((tmp_path / f"{name}.json").read_text())
    assert report["hardware"]
    assert len(report["rows"]) >= 4
