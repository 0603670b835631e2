"""Every wait between the copy stream, the kernels and the host is there, and is needed."""

import re
import warnings
from pathlib import Path

import pytest

import kvboost_triton
from kvboost_triton import KVBoost, StreamingConfig
from tests import tiny
from tests.streams import simulate

WAITS = [
    (path.name, number)
    for path in sorted(Path(kvboost_triton.__file__).parent.glob("*/*.py"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"\.(copies_wait|compute_waits|host_waits)\(", line)
]
TEXTS = [tiny.tokens(100, 1), tiny.tokens(100, 2), tiny.tokens(300, 3)]
pytestmark = pytest.mark.usefixtures("small_buffers")


def exercise(llama, folder, ignored=None):
    """Through streamed layers, then the host tier, an overflow and the disk. Returns the waits that were reached."""
    deep = tiny.model("llama", num_hidden_layers=3)
    with KVBoost(deep, tiny.TOKENIZER, num_blocks=8, streaming_config=StreamingConfig(keep_first_k=0)) as engine:
        layers = simulate(engine, ignored)
        tiny.assert_as_hf(engine.generate(TEXTS[0], 3), deep, TEXTS[0], 3)
    assert not layers.races

    options = {"chunk_size": 32, "num_blocks": 8, "disk_cache_dir": folder}
    with KVBoost(llama, tiny.TOKENIZER, **options) as engine:
        streams = simulate(engine, ignored)
        for text in 2 * TEXTS:
            tiny.assert_as_hf(engine.generate(text, 2), llama, text, 2)
        assert engine.cache_stats()["host_hits"] > 0
    assert not streams.races
    with KVBoost(llama, tiny.TOKENIZER, **options) as engine:
        for text in TEXTS:
            result = engine.generate(text, 2)
            tiny.assert_as_hf(result, llama, text, 2)
            assert result.cached_tokens == len(text) - 1
    return streams.sites | layers.sites


def test_with_every_wait(llama, tmp_path):
    assert exercise(llama, tmp_path) == set(WAITS) != set()


@pytest.mark.parametrize("wait", WAITS, ids=str)
def test_without_one_wait(wait, llama, tmp_path):
    with pytest.raises((AssertionError, FloatingPointError)), warnings.catch_warnings(action="ignore"):
        exercise(llama, tmp_path, wait)
