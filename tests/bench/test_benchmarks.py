"""Each benchmark at toy size, and `make card`."""

import itertools
import json
import math
import subprocess
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

from bench import __main__ as bench
from bench import busy, card, kernels, models
from bench.family_kernels import FamilyCases
from bench.inside import Inside
from bench.remote import PROGRAM
from kvboost_triton import device as devices
from kvboost_triton.backend import registry, timing
from tests.support import families, tiny

CPU = torch.device("cpu")
OTHERS = {
    "speculation": "--rounds 1 --model toy --tokens 8",
    "structured": "--rounds 1 --model toy --tokens 4 --requests 2",
    "server": "--requests 60 --clients 8 --num-blocks 100",
    "eviction": "--requests 300",
    "stalls": "--scale 0.01",
    "quality": "--model toy --cases 4 --strategies none query:0.2 query:1 --workloads two-hop changing-header",
    "sweep": "--types cohere doge",
    "reuse": "--model toy --tokens 600 --rounds 1",
}
TOYS = {name: part.toy for name, part in card.PARTS.items() if part.command == f"bench {name}"} | OTHERS
IN_A_SUBPROCESS = "server", "stalls"  # the others are spared the imports


def values(rows):
    return {row["measure"]: row["value"] for row in rows}


def check_chat(rows):
    assert [(row["exact"], row["repaired"] > 0) for row in rows] == [(True, False), (True, False), (False, True)]
    assert [row["tokens as HF"] for row in rows[:2]] == ["4/4"] * 2


def check_ttft(rows):
    assert [row["speed-up"] for row in rows] == pytest.approx([row["peer ms"] / row["ours ms"] for row in rows])
    assert {row["peer"] for row in rows} == {"plain HF", "hand-kept cache", "HF generate", "one at a time"}
    assert [row["workload"].endswith("approximate reuse") for row in rows] == [
        "shuffled" in row["workload"] for row in rows
    ]


def check_kernels(rows):
    ours = {row["case"].removeprefix("toy, "): row for row in rows if row["by"] == "kvboost-triton"}
    assert {row["our speed-up"] for row in ours.values()} == {1}
    work = {name: row["rate"] * row["ms"] / 1000 for name, row in ours.items()}
    assert work["prefill 64"] == pytest.approx(2 * (64 * 2 * 64) * 64 / 1e12)  # half of two products
    assert work["decode 16 x 64"] == pytest.approx(16 * 64 * 2 * 64 * 4 / 1e9)  # the bytes of K and V


def check_awq(rows):
    assert [(row["shape"], row["rows"]) for row in rows[2:4]] == [("toy, 128 to 256", 1), ("toy, 128 to 256", 300)]
    assert [row["speed-up"] for row in rows] == pytest.approx([row["plain ms"] / row["ms"] for row in rows])


def check_host(rows):
    ms = [row["ms"] for row in rows]
    assert len(ms) == 5
    assert 0 < ms[-2] < ms[-1]  # a part of each step, and the whole of it


def check_checksum(rows):
    step, check, _ = rows
    assert 0 < check["decode steps"] == pytest.approx(check["ms"] / step["ms"])


def check_busy(rows):
    found = values(rows)
    assert found["8 adapters over one"] == pytest.approx(found["tokens/s, 8 adapters"] / found["tokens/s, one adapter"])
    assert busy.idle_share([(8, 10), (0, 4), (1, 2), (3, 6)]) == 0.2


def check_workloads(rows):
    few_shot, agent = (
        {row["peer"]: row["tokens computed"] for row in rows if row["workload"] == name}
        for name in ("few-shot", "agent")
    )
    assert few_shot["kvboost-triton-approximate"] == few_shot["kvboost-triton"]
    assert few_shot["kvboost-triton"] <= few_shot["hand-kept cache"] < few_shot["plain HF"] / 4
    assert agent["kvboost-triton-approximate"] < 0.75 * agent["kvboost-triton"]
    for peer in "hand-kept cache", "kvboost-triton":
        assert [row["as HF"] for row in rows if row["peer"] == peer] == ["6/6", "6/6", "16/16"]


def check_tiers(rows):
    smaller = [row["value"] for row in rows if row["measure"] == "times smaller than fp16"]
    assert smaller == pytest.approx([0.5, 1.7, 3.0], rel=0.06)  # unquantised, it is in fp32


def check_streaming(rows):
    found = values(rows)
    assert found["layers resident, of 2"] == 2
    assert 0 < found["device GiB, peak"] <= found["device GiB, planned"] <= 1


def check_speculation(rows):
    assert all(row["same answer"] and row["accepted"] <= row["drafted"] for row in rows)
    assert sum(row["drafted"] for row in rows) > 0


def check_structured(rows):
    (row,) = rows
    assert 0 < row["share"] == pytest.approx(row["tokens/s"] / row["without a schema"])


def check_server(rows):
    found = values(rows)
    assert min(found["exact answers"], found["approximate answers"], found["of which hung up"], found["evictions"]) > 0
    assert found["of which differ from the answer given alone"] == found["pages still held"] == 0


def check_stalls(rows):
    kinds = Counter(name.split()[0] for name, seconds in values(rows).items() if 0 < seconds < math.inf)
    assert (kinds["cancelling"], kinds["decoding"], kinds["filling"], kinds["slowest"]) == (2, 4, 2, 6)
    assert kinds["longest"] == (5 if PROGRAM else 4)


def check_eviction(rows):
    uniform, zipf, bursty, _ = ((row["ours"], row["LRU"]) for row in rows)
    assert bursty == pytest.approx((0.8, 0.8), abs=0.01)  # 60 documents all fit, so only 60 of 300 requests miss
    assert max(uniform) < 0.15 < min(zipf)


def check_quality(rows):
    found = {row["strategy"]: row for row in rows if row["workload"] == "two-hop"}
    whole = found["query:1"]
    assert (whole["KL"] < 1e-9 < found["none"]["KL"], whole["exact"], whole["computed"]) == (True, 4, 1)
    assert found["none"]["computed"] < found["query:0.2"]["computed"] < 0.6


def check_sweep(rows):
    assert [(row["outcome"], row["moved text"]) for row in rows] == [("right", True), ("refused", None)]


def check_reuse(rows):
    computed = {row["workload"]: row["computed"] for row in rows}
    assert computed["changing header, turn 10"] < 0.6 < computed["question first, so exact"] == 1
    assert computed["six turns, results under one banner"] == computed["six turns, one file read at each turn"] == 1


@pytest.mark.parametrize("name", TOYS)
def test_a_benchmark_at_toy_size(name, tmp_path, monkeypatch, caplog):
    caplog.set_level("WARNING", "kvboost_triton")  # so that a benchmark's own level is undone
    pytest.importorskip(
        {"quality": "matplotlib", "streaming": "triton", "server": "openai", "stalls": "fastapi"}.get(name, "torch")
    )
    command = ["bench", name, "--device", "cpu", "--out", str(tmp_path), *TOYS[name].split()]
    if name in IN_A_SUBPROCESS:
        subprocess.check_call([sys.executable, "-m", *command])
    else:
        monkeypatch.setattr(sys, "argv", command)
        assert bench.main() == 0
    report = json.loads((tmp_path / f"{name}.json").read_text())
    assert report["hardware"].endswith("threads)")
    assert (tmp_path / f"{name}.png").exists() == (name in ("kernels", "ttft", "quality", "workloads"))
    globals()[f"check_{name}"](report["rows"])


def test_benchmarks_time_the_merged_path():
    model = tiny.model("llama")
    with models.engine(model, tiny.TOKENIZER) as engine:
        assert Inside(engine).statuses["merged projections"].state == "4 of 4"
        tiny.assert_as_hf(engine.generate([1, 2, 3], 3), model, [1, 2, 3], 3)


def test_a_kernels_time_leaves_out_python_and_the_flush(monkeypatch):
    """On a pretend card, where a call costs 100 us of Python, the kernel 3 us, the flush 40 and a replay 10."""
    clock = [0.0]
    captured = []

    def launch(device_us, host_us=100):
        clock[0] += (host_us + device_us) / 1e6
        captured.append(device_us)

    def capture(work):
        captured.clear()
        work()
        return lambda total=sum(captured): launch(total, host_us=10)  # noqa: B008

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(devices, "has_graphs", lambda device: True)
    monkeypatch.setattr(devices, "Recorder", lambda device: types.SimpleNamespace(capture=capture))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(L2_cache_size=8))
    monkeypatch.setattr(torch, "empty", lambda *args, **options: types.SimpleNamespace(zero_=lambda: launch(40)))
    assert timing.kernel_ms(lambda: launch(3), CPU) == pytest.approx(0.003)


@pytest.mark.gpu
def test_every_timed_kernel_can_be_captured():
    cases = list(kernels.Cases(registry.load("triton"), models.config_of("toy"), tiny.DEVICE).all([32]))
    for case in cases:
        devices.Recorder(tiny.DEVICE).capture(case.ours)
    assert len(cases) == 21


@pytest.mark.parametrize(("kind", "form"), [("gpt_oss", "heads of 16"), ("glm4_moe_lite", "latent of 24")])
def test_a_familys_kernels_are_timed_beside_peers(kind, form):
    cases = list(FamilyCases(models.ops_for(CPU), families.model(kind).cpu(), CPU).all([80]))
    for case in cases:
        for work in case.ours, *case.peers.values():
            work()
    assert [case.name for case in cases[2:4]] == [f"{form}, decode 16 x 80", "experts, 1 rows"]
    inner = 96 if kind == "gpt_oss" else 32
    assert (cases[3].amount, cases[5].amount) == pytest.approx(
        (2 * 3 * 64 * inner * 4 / 1e9, 2 * 80 * 2 * 3 * 64 * inner / 1e12)
    )


@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h"])
def test_the_recurrent_peers_compute_what_we_do(kind):
    cases = FamilyCases(models.ops_for(CPU), families.model(kind).cpu(), CPU)
    for shape, (sequences, rows) in itertools.product(cases.spec.states[:2], [(1, 80), (5, 1)]):
        case = cases.recurrence(shape, sequences, rows)
        theirs = case.peers["transformers"]()
        theirs = theirs.mT[:, 3:] if "convolution" in case.name else theirs[0] if shape.delta else theirs
        torch.testing.assert_close(case.ours().flatten(), theirs.flatten())


@pytest.mark.parametrize("name", ["kernels", "awq"])
def test_on_a_t4_what_needs_the_kernels_is_skipped(name, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "resolve", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(devices, "capability", lambda device: 75)
    monkeypatch.setattr(devices, "describe", lambda device: "T4")
    monkeypatch.setattr(devices, "using", lambda device: torch.no_grad())
    monkeypatch.setattr(registry, "interpreting", lambda: False)
    monkeypatch.setattr(sys, "argv", ["bench", name, "--out", str(tmp_path)])
    pytest.importorskip("triton")
    assert bench.main() == 0
    assert "this card is sm_75" in json.loads((tmp_path / f"{name}.json").read_text())["skipped"]
    assert models.dtype_for(torch.device("cuda:0")) == torch.float16


def test_card_carries_on_past_a_failure_and_keeps_one_report(monkeypatch, tmp_path, capsys):
    (tests := tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_good(): pass\ndef test_bad(): assert 1 == 2, 'unequal'\n"
        "def test_off(): pytest.skip('no moon')"
    )
    (tmp_path / "test_other.py").write_text("import pytest\npytest.importorskip('absent_package')")
    parts = {
        "tests": card.Part(f"pytest -p tests.conftest --rootdir {tmp_path} {tests} {tmp_path}/test_other.py"),
        "broken": card.Part("bench host --no-such-flag"),
        "sound": card.Part("bench eviction --requests 50"),
    }
    monkeypatch.setattr(card, "PARTS", parts)
    assert card.run(["tests", "broken"], CPU, tmp_path, False, None) == 1
    assert capsys.readouterr().err == "not completed: tests, broken\n"
    assert card.run(["sound"], CPU, tmp_path, False, None) == 0
    report = json.loads((tmp_path / "card.json").read_text())
    text = (tmp_path / "card.md").read_text()
    assert [part["outcome"] for part in report["parts"].values()] == ["failed", "failed", "passed"]
    assert report["parts"]["tests"]["tests"] == {"passed": 1, "failed": 1, "skipped": 2}
    facts = (
        devices.describe(CPU),
        f"torch: {torch.__version__[:4]}",
        "test_bad: AssertionError: unequal",
        "--no-such-flag",
        "- no moon: `test_some.test_off`",
        "absent_package': `test_other`",
    )
    assert [fact for fact in (*facts, report["parts"]["sound"]["title"]) if fact not in text] == []

    assert card.run(["sound"], CPU, tmp_path, True, 1e-4) == 1  # another set-up, and no time
    parts = json.loads((tmp_path / "card.json").read_text())["parts"]
    assert {name: part["outcome"] for name, part in parts.items()} == {"sound": "out of time"}


def test_cards_parts_name_tests_that_exist():
    paths = [word for part in card.PARTS.values() for word in part.command.split() if word.startswith("tests/")]
    assert [path for path in paths if not (Path(__file__).parents[2] / path).exists()] == [] != paths
