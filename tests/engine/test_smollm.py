"""A real model in a real chat."""

import itertools

import pytest

from bench.chat import converse
from kvboost_triton import KVBoost
from kvboost_triton.cli.scenarios import NOTES
from tests import tiny


def chat(engine, model, messages, questions, length):
    results = []
    for question in questions:
        messages = [*messages, {"role": "user", "content": question}]
        prompt = engine.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        results.append(engine.generate(messages, length))
        tiny.assert_as_hf(results[-1], model, prompt, length)
        messages.append({"role": "assistant", "content": results[-1].output_text})
    for earlier, later in itertools.pairwise(results):
        assert later.cached_tokens == earlier.prompt_tokens + earlier.generated_tokens - 1


def test_a_chat_reuses_its_history(smol, make_engine):
    chat(make_engine(*smol), smol[0], [], ["What is the capital of France?", "And of Italy?", "Which is older?"], 12)


@tiny.needs_kernels
def test_the_main_job_on_the_tuned_path(smol, with_graphs):
    """A chat with a moved document: the kernels, fusion, merged projections and graphs."""
    with KVBoost.from_pretrained(tiny.SMOL, backend="triton", dtype="float32", num_blocks=16) as engine:
        turns = converse(engine, " ".join(NOTES[0].split()[:44]), 3)
        said = [status[1:3] for status in tiny.statuses(engine).values()]
    assert [state for state, _ in said[1:]] == ["on", "61 norms, 30 activations, 30 RoPEs", "60 of 60", "30 of 30"]
    assert not any(cause for _, cause in said)
    assert all(turn.graph_steps for turn in turns)
    for turn in turns[:2]:
        tiny.assert_as_hf(turn.result, smol[0], turn.prompt, 3)


def test_a_batch_of_unequal_prompts(smol, make_engine):
    model, tokenizer = smol
    prompts = ["Once upon a time, in a village by the sea, there", "def fibonacci(n):", "Once upon a time, in a city"]
    engine = make_engine(*smol)
    for _ in range(2):
        results = engine.generate_batch(prompts, [8, 12, 4])
        for prompt, result in zip(prompts, results, strict=True):
            tiny.assert_as_hf(result, model, tokenizer.encode(prompt), result.generated_tokens)
            assert result.output_text == tokenizer.decode(result.output_token_ids)
    assert all(result.cached_tokens == result.prompt_tokens - 1 for result in results)


@pytest.mark.parametrize("stop", ["ive, si", ["never", "ive, si"]])
def test_a_stop_string_that_spans_tokens(stop, smol, make_engine):
    generation = make_engine(*smol).submit("Counting: one, two, three,", 20, stop=stop)
    assert "".join(generation) == " four, f"
    result = generation.result()
    assert (result.output_text, result.finish_reason, result.generated_tokens) == (" four, f", "stop", 5)
