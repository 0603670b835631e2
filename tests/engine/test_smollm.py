"""A real model in a real chat."""

import itertools

import pytest

from kvboost_triton.cli.scenarios import NOTES
from tests import tiny
from tests.engine.test_graphs import assert_main_job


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
def test_the_main_job_on_the_tuned_path(smol, with_graphs, pytestconfig):
    if tiny.DEVICE.type != "cuda" and not pytestconfig.getoption("slow"):
        pytest.skip("it takes many minutes in the interpreter: pass --slow")
    assert_main_job(tiny.SMOL, smol[0], NOTES[0])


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
