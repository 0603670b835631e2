"""The command line."""

import os
import re
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest

from kvboost_triton.cli import main
from kvboost_triton.cli.scenarios import SCENARIOS
from tests import tiny


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("llama", max_position_embeddings=4096).save_pretrained(path)
    tiny.TOKENIZER.save_pretrained(path)
    return str(path)


@pytest.mark.parametrize(("flags", "share"), [([], "auto"), (["--gpu-memory-utilization", "0.5"], 0.5)])
def test_a_server_fills_the_gpu_unless_it_is_told_a_share(flags, share, monkeypatch):
    monkeypatch.setattr("kvboost_triton.cli.serve._serve", serve := mock.Mock())
    assert main(["serve", "--model", "any", "--port", "0", *flags]) == 0
    assert serve.call_args.args[1]["gpu_memory_utilization"] == share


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
    return output, [(int(row[2].rstrip("%")), row[-2:]) for row in rows]


def test_demo(folder, capsys):
    _, rows = _demo(capsys, "chat", "--model", folder, "--recompute-ratio", "1")
    assert [(reused > 90, right) for reused, right in rows] == [(False, ["no"] * 2)] + [(True, ["no"] * 2)] * 7
    output, rows = _demo(capsys, "--model", folder)
    assert [reused > 60 for reused, _ in rows] == [False] + [True] * 13 + [False] + [True] * 5
    assert re.search(r"exact: [1-9]\d* +moved: [1-9]\d* +repaired: [1-9]\d* +new: [1-9]", output)


def test_the_demo_says_which_answers_are_right(folder, capsys, monkeypatch):
    chat = SCENARIOS["chat"]()
    monkeypatch.setitem(SCENARIOS, "chat", lambda: chat._replace(prompts=chat.prompts[:2], answers=(".", "stairs")))
    assert [right for _, right in _demo(capsys, "chat", "--model", folder)[1]] == [["yes"] * 2, ["no"] * 2]


def test_exact_only_as_a_flag(folder, capsys):
    output, rows = _demo(capsys, "agent", "--model", folder, "--exact-only")
    assert ("moved:" in output, max(reused for reused, _ in rows) < 5) == (False, True)


@pytest.mark.parametrize("name", ["code", "few-shot", "system-prompt"])
def test_a_demo_by_name(name, folder, capsys):
    assert [reused > 40 for reused, _ in _demo(capsys, name, "--model", folder)[1]] == [False] + [True] * 5


@tiny.needs_triton
def test_doctor(triton_folder):
    environment = os.environ | ({"PYTHONPATH": triton_folder} if triton_folder else {})
    command = [sys.executable, "-m", "kvboost_triton", "doctor"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    output = ended.stdout
    if "Triton 3.6's interpreter needs" in output:
        pytest.skip("Triton 3.6's interpreter needs a NumPy older than 2.4")
    assert (ended.returncode, ended.stderr) == (0, ""), output
    assert all(
        word in output
        for word in ("device", "transformers", "build tools", "backend", "decode attention", "paged gather")
    )
    assert " ok " in output
    assert "FAILED" not in output


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"kvboost-triton (\d\S+|not installed)\n", capsys.readouterr().out)


def test_sizes_and_the_context_length_as_flags(folder, capsys):
    flags = "--max-cache-bytes", "1 GiB", "--disk-cache-bytes", "2.5e6", "--vram", "4e9", "--dtype", "FP32"
    assert main(["generate", "--raw", "text", "--model", folder, *flags, "--max-model-len", "6"]) == 0
    assert "4 prompt tokens" in (said := capsys.readouterr().err) and "3 generated" in said


@pytest.mark.skipif(os.name != "posix", reason="uses signals")
def test_a_second_ctrl_c_prints_no_traceback(folder):
    """The first one begins to close the engine, which here never ends."""
    program = """
import signal, sys, time
from kvboost_triton.cli import main
from kvboost_triton.cli.scenarios import SCENARIOS
from kvboost_triton.runtime.scheduler import Scheduler
signal.signal(signal.SIGINT, signal.default_int_handler)
def announce(word, seconds):
    return lambda scheduler: print(word, flush=True) or time.sleep(seconds)
Scheduler.step, Scheduler.close = announce("step", 0.2), announce("closing", 600)
main(["generate", "text", "--model", sys.argv[1]])
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, folder], **pipes) as process:
        for word in "step\n", "closing\n":
            assert word in process.stdout
            time.sleep(0.2)  # for the main thread to be waiting
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (-signal.SIGINT, False)
