"""Schemas, patterns, biases, processors, and the prompt's log-probabilities."""

import copy
import json
import re
from typing import Annotated, Literal

import pytest
import torch

from bench.inside import Inside
from kvboost_triton import SpeculativeConfig, StreamingConfig
from kvboost_triton.text import unions
from tests.support import families, tiny
from tests.support.reciter import reciter

PROMPT = tiny.tokens(40)
CHAT = [{"role": "user", "content": "Where?"}]
TOWN = {
    "type": "object",
    "properties": {"town": {"enum": ["Oslo", "Tromsø"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOWN |= {"required": ["town", "days"], "additionalProperties": False}


@tiny.needs("llguidance")
@pytest.mark.parametrize("overlap", [False, True])
def test_each_answer_in_a_batch_keeps_to_its_own_grammar(overlap, engine, llama, monkeypatch):
    if overlap:
        tiny.overlap_steps(monkeypatch)
    options = {"json_schema": [TOWN, json.dumps(TOWN), None, None], "regex": [None, None, r"\d{3}-[a-c]{2}", None]}
    results = engine.generate_batch(
        [PROMPT] * 4, [60, 60, 60, 5], do_sample=[True] * 3 + [False], seed=[1, 2, 3, 4], **options
    )
    for result in results[:2]:
        found = json.loads(result.output_text)
        assert (result.finish_reason, found["town"] in ("Oslo", "Tromsø"), 1 <= found["days"] <= 9) == (
            "stop",
            True,
            True,
        )
    assert re.fullmatch(r"[\d]{3}-[a-c]{2}", results[2].output_text)
    tiny.assert_as_hf(results[3], llama, PROMPT, 5)


@tiny.needs("llguidance")
def test_a_union_gets_its_discriminator_though_that_has_a_default(engine):
    pydantic = pytest.importorskip("pydantic")

    class Cat(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel, extra="forbid"):
        kind: Literal["dog"] = "dog"

    class Home(pydantic.BaseModel, extra="forbid"):
        pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]

    eager_to_close = {tiny.TOKENIZER.encode("}")[-1]: 100}
    result = engine.generate(PROMPT, 60, json_schema=Home, logit_bias=eager_to_close)
    assert Home.model_validate_json(result.output_text).pet.model_fields_set == {"kind"}


def tagged(value, **more):
    return {"type": "object", "properties": {"k": {"const": value}, **more}, "required": ["k"]}


@tiny.needs("llguidance")
@pytest.mark.parametrize(
    ("definitions", "more", "is_taken"),
    [
        ([tagged("a"), tagged("b"), {"type": "null"}], {}, True),
        ([tagged("a", inner={"$ref": "#"}), tagged("b")], {"discriminator": {"propertyName": "k"}}, True),
        ([tagged("a"), tagged("a", other={})], {}, False),
        ([tagged("a"), tagged("b") | {"required": []}, tagged("c") | {"required": []}], {}, False),
        ([{"type": "integer"}, {"type": "number"}], {}, False),
    ],
)
def test_a_one_of_references_is_taken_if_they_exclude_each_other(definitions, more, is_taken, engine):
    named = {f"d{number}": one for number, one in enumerate(definitions)}
    schema = {"$defs": named, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in named], **more}
    if is_taken:
        assert engine.generate(PROMPT, 3, json_schema=schema).output_text in ('{"k', "nul")
    else:
        with pytest.raises(ValueError, match="oneOf needs"):
            engine.generate(PROMPT, 1, json_schema=schema)


def test_a_discriminator_does_not_swell_its_schema():
    schema = {"oneOf": [{}] * 100, "discriminator": {"propertyName": "k" * 1000}}
    length = len(json.dumps(schema))
    unions.rewrite(schema)
    assert len(json.dumps(schema)) < 2 * length


@tiny.needs("llguidance")
@pytest.mark.parametrize("draft_model", [False, True])
def test_drafts_change_no_constrained_answer(draft_model, make_engine, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost_triton.speculative.speculator.STREAMED_DISCOUNT", 0.001)
    drafts = SpeculativeConfig(str(tiny.saved(llama, tmp_path)) if draft_model else None)
    plain = make_engine()
    drafting = make_engine(speculative_config=drafts, streaming_config=StreamingConfig(keep_first_k=1))
    for pattern in "(abc|abd|xy){14}", "(abcd){3}e(abcx){3}":
        first, second = (
            one.generate("abcabdxy", 60, do_sample=True, seed=1, regex=pattern) for one in (plain, drafting)
        )
        assert first.output_token_ids == second.output_token_ids and re.fullmatch(pattern, second.output_text)
    assert drafting.cache_stats()["accepted_tokens"] > 5


@tiny.needs("llguidance")
@pytest.mark.parametrize(("header", "thinks"), [("", True), ("<think>\n", True), ("<think></think>", False)])
def test_the_grammar_starts_after_the_thinking(header, thinks, make_engine):
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = "{# <think> #}{{ messages[0].content }}{{ '" + header + "' if add_generation_prompt }}"
    says = tokenizer.encode(("" if header else "<think>") + "hm</think>")
    result = make_engine(reciter([*says, 257]), tokenizer).generate(CHAT, 20, regex="yes")
    assert result.output_text == (tokenizer.decode(says) if thinks else "") + "yes"


@tiny.needs("llguidance")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "not": {"const": []}}}, "'not'"),
        ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf needs .* use anyOf"),
        ({"json_schema": {"enum": ["x" * 300_000]}}, "over the limit"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": "[1"}, "must be an object"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"logit_bias": {260: 1}}, "token id 260"),
        ({"logit_bias": {"a": 1}}, "from token ids to numbers"),
        ({"stop_token_ids": [-1]}, "list of token ids"),
        ({"continue_final_message": True}, "must be a list of chat messages"),
    ],
)
def test_what_cannot_be_done_is_named(options, cause, engine):
    with pytest.raises(ValueError, match=cause):
        engine.generate(PROMPT, **options)


def test_ends_and_biases_are_as_in_transformers(make_engine, llama):
    answer = tiny.hf_generate(llama, PROMPT, 8)
    model = tiny.model("llama")
    model.generation_config.eos_token_id = answer[2]
    engine = make_engine(model)
    bias = {answer[0]: -torch.inf, PROMPT[0]: 2.5, 7: 1.5}
    for ours, theirs in (
        ({"ignore_eos": True}, {"eos_token_id": 259}),
        ({"stop_token_ids": [answer[1]]}, {"eos_token_id": answer[1]}),
        ({"min_new_tokens": 5}, {"min_new_tokens": 5}),
        (
            {"logit_bias": bias, "repetition_penalty": 1.3},
            {"sequence_bias": [[[key], value] for key, value in bias.items()], "repetition_penalty": 1.3},
        ),
    ):
        assert engine.generate(PROMPT, 8, **ours).output_token_ids == tiny.hf_generate(model, PROMPT, 8, **theirs)


def test_a_processor_sees_each_token_once_and_its_error_is_its_own(make_engine, llama, monkeypatch):
    tiny.overlap_steps(monkeypatch)
    lengths = []

    def shifting(ids, scores):
        lengths.append(ids.shape[1])
        return scores.roll(int(ids[0, -1]), 1)

    for engine in make_engine(), make_engine(speculative_config=SpeculativeConfig()):
        lengths.clear()
        broken, sound = Inside(engine).submit_together(
            [(PROMPT, {"max_new_tokens": 4, "logits_processor": one}) for one in (lambda *_: 1 / 0, shifting)]
        )
        tokens = sound.result().output_token_ids
        assert lengths == [40, 41, 42, 43]
        assert tokens == tiny.hf_generate(llama, PROMPT, 4, logits_processor=[shifting])
        with pytest.raises(ZeroDivisionError):
            broken.result()


@pytest.mark.parametrize(("kind", "pages"), [("llama", 256), ("llama", 24), ("qwen3_5_text", 256)])
@torch.no_grad()
def test_prompt_logprobs_on_a_cache_hit_in_bounded_steps(kind, pages, make_engine, llama, monkeypatch):
    tiny.overlap_steps(monkeypatch)
    model = llama if kind == "llama" else families.model(kind)
    prompts = [tiny.tokens(600), tiny.tokens(90, 1), [5]]
    (engine := make_engine(model, num_blocks=pages)).warm(prompts[0])
    with tiny.watching_steps(engine) as steps:
        results = engine.generate_batch(prompts, [0, 40, 1], prompt_logprobs=[2, 0, 1])
    assert max(sum(map(len, step)) for step in steps) <= 256 + 3
    for prompt, result, depth in zip(prompts, results, (2, 0, 1), strict=True):
        expected = model(torch.tensor([prompt], device=model.device)).logits[0, :-1].log_softmax(-1).cpu()
        (first, *scores) = result.prompt_logprobs
        assert (first, [one.token_id for one in scores]) == (None, prompt[1:])
        assert [one.logprob for one in scores] == pytest.approx(
            expected[range(len(scores)), prompt[1:]].tolist(), abs=2e-4
        )
        assert [list(one.top) for one in scores] == expected.topk(depth).indices.tolist()
    assert engine.generate(prompts[1], 1).cached_tokens > 60 or pages == 24


@tiny.needs("llguidance")
@pytest.mark.parametrize(("links", "depth"), [(3500, 1), (40, 100)])
def test_a_long_chain_of_references(links, depth, engine):
    def link(number):
        return json.loads('{"items":' * depth + f'{{"$ref":"#/$defs/{number + 1}"}}' + "}" * depth)

    schema = {"type": "array", **link(-1), "$defs": {**{str(one): link(one) for one in range(links)}, str(links): {}}}
    assert engine.generate(PROMPT, 1, json_schema=schema).output_text == "["


@tiny.needs("llguidance")
def test_a_grammar_that_cannot_begin_or_go_on(engine):
    with pytest.raises(ValueError, match="stop_token_ids"):
        engine.generate(PROMPT, json_schema=TOWN, stop_token_ids=tiny.TOKENIZER.encode("{", add_special_tokens=False))
    with pytest.raises(ValueError, match="continue_final_message cannot"):
        engine.generate([*CHAT, {"role": "assistant", "content": "{"}], json_schema=TOWN, continue_final_message=True)
