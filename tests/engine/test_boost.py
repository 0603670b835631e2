"""A model's own generate() and pipelines, on the engine."""

import copy

import pytest
import torch
import transformers

from kvboost_triton import boost
from tests import families, tiny

TOKENIZER = copy.deepcopy(tiny.TOKENIZER)
TOKENIZER.pad_token, TOKENIZER.padding_side = "<s>", "left"
BATCH = TOKENIZER(["A short one.", "And a rather longer prompt, after it."], padding=True, return_tensors="pt").to(
    tiny.DEVICE
)


class Seen(transformers.generation.BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


class EachRowItsOwn(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.scatter(1, input_ids[:, :1] % 200 + torch.arange(len(scores), device=scores.device)[:, None], 4.0)


class FirstRowSoon(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **others):
        return (torch.arange(len(input_ids), device=input_ids.device) == 0) & (input_ids.shape[1] >= 40)


@pytest.fixture
def model():
    return tiny.model("llama")


@pytest.fixture
def engine(model):
    with boost(model, TOKENIZER, chunk_size=16, num_blocks=64) as made:
        yield made


def test_narrow_ids_come_back_wide(model, engine):
    ids = BATCH.input_ids[1:].int()
    ours, theirs = model.generate(ids, max_new_tokens=2), type(model).generate(model, ids, max_new_tokens=2)
    torch.testing.assert_close(ours, theirs)


def cases(answer):
    """`answer` is the first row's, so that it can be made to end."""
    ends = {"eos_token_id": [answer[3], 258], "pad_token_id": 256}
    return {
        "greedy": {},
        "ends": ends,
        "least": {**ends, "min_new_tokens": 6},
        "penalty": {"repetition_penalty": 1.7},
        "config": {"generation_config": transformers.GenerationConfig(**ends, repetition_penalty=1.2)},
        "criteria": {
            **ends,
            "eos_token_id": 258,
            "stopping_criteria": transformers.StoppingCriteriaList([FirstRowSoon()]),
        },
        "criteria with no end": {"stopping_criteria": transformers.StoppingCriteriaList([FirstRowSoon()])},
        "strings": {
            **ends,
            "eos_token_id": 258,
            "stop_strings": list("abcdefghijklmnopqrstuvwxyz"),
            "tokenizer": TOKENIZER,
        },
        "processor": {"logits_processor": transformers.LogitsProcessorList([EachRowItsOwn()]), **ends},
        "n-grams": {"no_repeat_ngram_size": 1},
        "several": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        "typical": {"do_sample": True, "typical_p": 0.8, "num_return_sequences": 2},
    }


@pytest.mark.parametrize("name", cases([0] * 4))
def test_it_returns_and_streams_what_transformers_does(name, model, engine, llama):
    options, outcomes = cases(llama.generate(**BATCH, max_new_tokens=4)[0, -4:].tolist())[name], []
    for one in llama, model:
        torch.manual_seed(0)
        outcomes.append(
            (one.generate(**BATCH, max_new_tokens=10, streamer=(seen := Seen()), **options).tolist(), seen.events)
        )
    assert outcomes[0] == outcomes[1]
    assert engine.cache_stats()["computed_tokens"] >= 49
    tiny.assert_idle(engine)


def test_scores_and_logits(model, engine, llama):
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "repetition_penalty": 1.3}
    theirs, ours = (one.generate(**BATCH, **options, output_scores=True, output_logits=True) for one in (llama, model))
    for name in "sequences", "scores", "logits":
        torch.testing.assert_close(ours[name], theirs[name], atol=2e-4, rtol=0)
    assert engine.cache_stats()["computed_tokens"] == 49 + 2 * 3
    assert torch.equal(model.generate(**BATCH, **options).sequences, theirs.sequences)


def test_a_pipeline_reuses_its_chat_and_a_seed_repeats(model, engine, llama):
    chat, options = (
        [{"role": "user", "content": "Name three rivers in Europe."}],
        {"max_new_tokens": 5, "do_sample": False},
    )
    theirs, ours = (transformers.pipeline("text-generation", one, tokenizer=TOKENIZER) for one in (llama, model))
    assert ours(chat, **options) == ours(chat, **options) == theirs(chat, **options)
    assert engine.cache_stats()["cached_tokens"] > 40
    sampled = [
        torch.manual_seed(seed) and model.generate(**BATCH, do_sample=True, max_new_tokens=8).tolist()
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"attention_mask": BATCH["attention_mask"].flip(1)}, "padding on the right"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_what_the_engine_cannot_do_goes_to_transformers_with_one_warning(options, cause, model, engine, llama):
    arguments = {**BATCH, "max_new_tokens": 3, **options}
    with pytest.warns(UserWarning, match=cause) as warned:
        for _ in range(2):
            assert torch.equal(model.generate(**arguments), llama.generate(**arguments))
    assert (sum(cause in str(one.message) for one in warned), engine.cache_stats()["computed_tokens"]) == (1, 0)


def test_an_image_goes_to_transformers_and_text_to_the_engine():
    model, ids = families.model("gemma3"), torch.tensor([[5, *[families.IMAGE] * 4, 6]], device=tiny.DEVICE)
    picture = {"input_ids": ids, "pixel_values": torch.ones(1, 3, 28, 28, device=tiny.DEVICE), "max_new_tokens": 3}
    text = {"input_ids": ids[:, ::5], "token_type_ids": 0 * ids[:, ::5], "max_new_tokens": 3}
    expected = [model.generate(**inputs).tolist() for inputs in (picture, text)]
    with boost(model, TOKENIZER, num_blocks=16) as engine, pytest.warns(UserWarning, match="does not take"):
        assert [model.generate(**inputs).tolist() for inputs in (picture, text)] == expected
        assert engine.cache_stats()["prompt_tokens"] == 2


def test_closing_restores_the_model(model, engine):
    with pytest.raises(ValueError, match="boosted already"):
        boost(model, TOKENIZER)
    boosted = model.generate(**BATCH, max_new_tokens=3)
    engine.close()
    assert "generate" not in vars(model) and type(model) is transformers.LlamaForCausalLM
    assert torch.equal(model.generate(**BATCH, max_new_tokens=3), boosted)


def test_a_hook_that_comes_later_is_obeyed(model, engine):
    model.lm_head.register_forward_hook(
        lambda module, args, out: out.index_fill(-1, BATCH.input_ids.new_tensor([7]), 99)
    )
    with pytest.warns(UserWarning, match="changed since boost"):
        assert model.generate(**BATCH, max_new_tokens=2)[:, -2:].tolist() == [[7, 7]] * 2


def test_a_copy_runs_its_own_weights(model, engine):
    other = copy.deepcopy(model)
    other.lm_head.weight.data.zero_()
    assert other.generate(**BATCH, max_new_tokens=1)[:, -1].tolist() == [0, 0]
    assert engine.cache_stats()["prompt_tokens"] == 0


def test_a_cut_at_the_context_length_is_a_warning(model):
    with boost(model, TOKENIZER, context_length=48, num_blocks=16), pytest.warns(UserWarning, match="cut at.* 48"):
        model.generate(**BATCH, max_new_tokens=30)
