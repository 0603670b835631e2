"""The command line."""

import re
import subprocess
import sys

import pytest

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
    if ops.interpreting() and ops.interpreter_fault():
        pytest.skip(ops.interpreter_fault())
    output = subprocess.check_output([sys.executable, "-m", "kvboost_triton", "doctor"], text=True)
    assert all(
        word in output
        for word in ("device", "transformers", "build tools", "backend", "decode attention", "paged gather")
    )
    assert " ok " in output
    assert "FAILED" not in output
