"""Checks a chat with every fast path on, for a tiny model or a real one."""

from bench.chat import converse
from bench.inside import Inside
from kvboost_triton import KVBoost
from tests.support import tiny


def assert_main_job(name, model, document):
    """A chat with a moved document, on the kernels with fusion, merged projections and graphs."""
    with KVBoost.from_pretrained(name, backend="triton", dtype="float32", num_blocks=32) as engine:
        turns = converse(engine, document, 3)
        said = Inside(engine).statuses
    layers = model.config.num_hidden_layers
    assert not any(status.cause for status in said.values())
    assert (
        said["fused modules"].state
        == f"{2 * layers + 1} norms, {layers} activations, {layers} RoPEs, {2 * layers} sums"
    )
    assert said["merged projections"].state == f"{2 * layers} of {2 * layers}"
    assert all(turn.graph_steps for turn in turns)
    for turn in turns[:2]:
        tiny.assert_as_hf(turn.result, model, turn.prompt, 3)
