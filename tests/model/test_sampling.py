"""Sampling through the engine: distributions, seeds and filters."""

import math

import pytest
import torch

from bench.inside import Inside
from kvboost_triton.backend import registry
from kvboost_triton.model.sampling import Sampler, SampleRequest, sample
from kvboost_triton.options import RequestOptions
from tests.support import tiny

PROMPT = tiny.tokens(30)


def test_an_answers_tokens_follow_the_distribution():
    """Over seeds, and along one answer."""
    expected = torch.tensor([0.5, 0.25, 0.15, 0.1, 0.0])
    count = 2000
    samplers = [Sampler(RequestOptions(do_sample=True, seed=seed), PROMPT) for seed in range(count)]
    for draws in (
        list(map(SampleRequest, samplers)),
        [SampleRequest(samplers[0], range(ahead)) for ahead in range(count)],
    ):
        counts = sample(registry.load("torch"), expected.log().expand(count, -1), draws).bincount(minlength=5)
        assert counts[4] == 0
        assert ((counts - count * expected)[:4] ** 2 / (count * expected[:4])).sum() < 16.3  # chi-squared, p = 0.001


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_settings_that_amount_to_greedy(options, engine, llama):
    tiny.assert_as_hf(engine.generate(PROMPT, 10, do_sample=True, **options), llama, PROMPT, 10)


def test_a_seed_gives_the_same_tokens_cold_warm_and_in_any_company(engine):
    alone = engine.generate(PROMPT, 20, do_sample=True, seed=1)
    batch = engine.generate_batch(
        [PROMPT] * 4, 20, do_sample=[False, True, True, True], seed=[1, 2, 1, 3], top_k=[0, 0, 0, 5]
    )
    assert [result.output_token_ids == alone.output_token_ids for result in batch] == [False, False, True, False]
    assert batch[2].cached_tokens == 29


def test_without_a_seed_pytorchs_generator_decides(engine):
    def draw():
        return engine.generate(PROMPT, 10, do_sample=True).output_token_ids

    torch.manual_seed(5)
    first = draw()
    second = draw()
    torch.manual_seed(5)
    assert draw() == first != second


def test_the_models_own_repetition_penalty(make_engine, llama):
    model = tiny.model("llama")
    model.generation_config.repetition_penalty = 1.6
    engine = make_engine(model)
    plain = tiny.hf_generate(llama, PROMPT, 40)
    for _ in range(2):
        result = engine.generate(PROMPT, 40)
        tiny.assert_as_hf(result, model, PROMPT, 40)
    assert result.output_token_ids != plain
    assert engine.generate(PROMPT, 40, repetition_penalty=1).output_token_ids == plain


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-2, -1)])
def test_presence_and_frequency_penalties_count_generated_tokens(presence, frequency, engine, llama):
    expected = []
    for _ in range(60):
        counts = torch.tensor(expected, dtype=torch.long).bincount(minlength=tiny.VOCABULARY)
        scores = tiny.hf_logits(llama, PROMPT + expected) - presence * (counts > 0) - frequency * counts
        expected.append(int(scores.argmax()))
    assert (
        engine.generate(PROMPT, 60, presence_penalty=presence, frequency_penalty=frequency).output_token_ids == expected
    )
    assert expected != tiny.hf_generate(llama, PROMPT, 60)


def test_several_eos_ids(make_engine, llama):
    plain = tiny.hf_generate(llama, PROMPT, 20)
    model = tiny.model("llama")
    last = next(at for at in range(4, 20) if plain[at] not in plain[:at])
    model.generation_config.eos_token_id = [259, plain[last]]
    result = make_engine(model).generate(PROMPT, 20)
    tiny.assert_as_hf(result, model, PROMPT, 20)
    assert (result.output_token_ids, result.finish_reason) == (plain[: last + 1], "stop")
    assert result.output_text == tiny.TOKENIZER.decode(plain[:last], skip_special_tokens=True)


def test_no_new_tokens(engine):
    result = engine.generate(PROMPT, 0)
    assert (result.output_text, result.output_token_ids, result.finish_reason) == ("", [], "length")
    assert result.first_token_logits is None
    assert engine.generate(PROMPT, 0).cached_tokens == 30


def test_logprobs_are_the_models_own(engine, llama):
    result = engine.generate(PROMPT, 5, temperature=3, do_sample=True, seed=0, repetition_penalty=2, logprobs=3)
    assert [entry.token_id for entry in result.logprobs] == result.output_token_ids
    for index, entry in enumerate(result.logprobs):
        expected = tiny.hf_logits(llama, PROMPT + result.output_token_ids[:index]).log_softmax(0)
        assert math.isclose(entry.logprob, expected[entry.token_id], abs_tol=1e-4)
        assert list(entry.top) == expected.topk(3).indices.tolist()
    assert engine.generate(PROMPT, 1).logprobs is None


def test_a_step_waits_for_the_device_once_whatever_the_batch_asks_for(engine, monkeypatch):
    waits = []
    runner = Inside(engine).runner

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits.extend({function.__name__} & {"cpu", "item", "tolist", "__int__", "__float__", "__bool__"})
            return function(*args, **(kwargs or {}))

    def unwatched(*args, forward=runner.forward):  # the meta device's tests cover the model's part
        with torch._C.DisableTorchFunction():
            return forward(*args)

    monkeypatch.setattr(runner, "forward", unwatched)
    mode = Watching()
    Inside(engine).call(lambda: mode.__enter__())
    options = {"do_sample": [True, False, True], "logprobs": [None, 0, 5], "repetition_penalty": [1.2, 1, 1.1]}
    results = engine.generate_batch([tiny.tokens(9, seed) for seed in range(3)], 4, top_k=5, **options)
    Inside(engine).call(lambda: mode.__exit__(None, None, None))
    assert waits == ["cpu"] * 4
    assert [len(result.logprobs[3].top) for result in results[1:]] == [0, 5]
