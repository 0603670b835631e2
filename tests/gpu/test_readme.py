"""The README's first example, with SmolLM2's real weights."""

import re
from pathlib import Path

import pytest

from bench.inside import Inside
from tests.simulator.ptx.kernel import options

pytestmark = pytest.mark.gpu


def test_it_runs_on_kernels_and_graphs_and_answers_as_transformers_does(
    smol_is_available, late_compilations, monkeypatch
):
    monkeypatch.setattr(options, "races", 0)  # which other tests look for, at half the speed
    program = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.S)[1]
    loading, chatting = program.replace("max_new_tokens=", "do_sample=False, max_new_tokens=").split("chat = []")
    exec(loading, names := {})
    with names["engine"] as engine:
        exec(f"chat = []{chatting}", names)
        said = Inside(engine).statuses
        assert [said[name][1:3] for name in ("kernels", "CUDA graphs")] == [("Triton", None), ("on", None)]
        assert said["fused modules"][1:3] == ("61 norms, 30 activations, 30 RoPEs, 60 sums", "")
        assert engine.paged_stats()["graph_steps"] > 8
        assert engine.cache_stats()["cached_tokens"] > 40
    assert late_compilations == []

    chat = names["chat"]
    plain = names["ask"]  # with the engine closed, the pipeline is transformers' own again
    plain.device = plain.model.cpu().device
    for turn in 1, 3:
        assert plain(chat[:turn], max_new_tokens=20, do_sample=False)[0]["generated_text"] == chat[: turn + 1]
