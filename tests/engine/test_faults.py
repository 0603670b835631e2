"""After a lost CUDA context the engine stops, and says so."""

import subprocess
import sys

import pytest
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton import device as devices
from tests.support import tiny

LOST = "stopped on an error.*CUDA context is lost, so restart the process"


def illegal_access(*args):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


@pytest.mark.parametrize("where", ["launch", "copy"])
def test_every_request_ends_and_nothing_more_is_asked_of_the_device(where, llama, monkeypatch, caplog):
    with KVBoost(llama, tiny.TOKENIZER, max_batch_size=1) as engine:
        engine.warm(tiny.tokens(20))
        model = Inside(engine).runner
        monkeypatch.setattr(model, where, illegal_access)
        monkeypatch.setattr(devices, "synchronize", illegal_access)
        with pytest.raises(RuntimeError, match=f"{LOST}.*illegal memory access"):
            engine.generate_batch([tiny.tokens(20), tiny.tokens(9, 1)], 3)
        assert not engine.alive
        with pytest.raises(RuntimeError, match=LOST):
            engine.generate("text")
    assert model.pool.size > 0
    assert [record.levelname for record in caplog.records if "context is lost" in record.message] == ["ERROR"]


def test_an_error_that_leaves_the_context_fails_only_its_request(engine, llama, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(torch.AcceleratorError):
        patch.setattr(Inside(engine).runner, "launch", illegal_access)
        engine.generate([1, 2], 2)
    tiny.assert_as_hf(engine.generate([1, 2], 2), llama, [1, 2], 2)


@pytest.mark.slow
@pytest.mark.gpu
def test_a_real_fault_on_a_gpu_stops_the_engine():
    program = """
import contextlib, os, sys, pytest, torch
from kvboost_triton import KVBoost
from tests.support import tiny
engine = KVBoost(tiny.model("llama"), tiny.TOKENIZER, num_blocks=8)
with contextlib.suppress(RuntimeError):
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")].item()
with pytest.raises(RuntimeError, match=sys.argv[1]):
    engine.generate("text")
os._exit(7 + engine.alive)
"""
    assert subprocess.call([sys.executable, "-c", program, LOST]) == 7
