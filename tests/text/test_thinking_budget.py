"""A model's thinking ends when its budget is spent."""

import copy

import pytest

from kvboost_triton import SpeculativeConfig
from kvboost_triton.text import reasoning
from kvboost_triton.text.thinking_budget import ThinkingBudget
from tests.support import tiny

CHAT = [{"role": "user", "content": "Think."}]


def thinker(*special):
    tokenizer = copy.deepcopy(tiny.TOKENIZER)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>{% endif %}"
    return tokenizer


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")], ids=["in pieces", "as tokens"])
@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("drafts", [None, SpeculativeConfig()], ids=["plain", "drafts"])
def test_the_answer_goes_on_from_the_closed_thinking(special, budget, drafts, make_engine, llama):
    tokenizer = thinker(*special)
    engine = make_engine(llama, tokenizer, speculative_config=drafts)
    prompt = tokenizer.encode("Think.<think>")
    closing = tokenizer.encode("</think>")
    expected = tiny.hf_generate(llama, prompt, 5)[:budget] + closing
    expected += tiny.hf_generate(llama, prompt + expected, 4)
    assert engine.generate(CHAT, len(expected), thinking_token_budget=budget).output_token_ids == expected


@tiny.needs("llguidance")
def test_a_grammar_begins_after_it(make_engine, llama):
    result = make_engine(llama, thinker()).generate(CHAT, 30, regex="yes", thinking_token_budget=3)
    assert result.output_text.endswith("</think>yes")


def written(tokenizer, marks, is_open, budget, wanted):
    """What a model that wants to write these texts in turn does write. A forced token ends the text that it is in."""
    follower = ThinkingBudget(tokenizer, marks, is_open, budget)
    tokens = []
    ahead = ThinkingBudget(tokenizer, marks, is_open, budget)

    def write(token):
        follower.advance(token)
        tokens.append(token)
        assert ahead.forced_token(tokens) == follower.forced_token()

    for text in wanted:
        for token in tokenizer.encode(text):
            if follower.forced_token() is None:
                write(token)
        while (token := follower.forced_token()) is not None:
            write(token)
    return tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (["\n<think>abcdef", "So"], "\n<think>abc</think>So"),
        (["<think>a</think>", "A long answer"], "<think>a</think>A long answer"),
        (["Write <think> first."], "Write <think> first."),
    ],
)
def test_only_thinking_that_begins_the_answer_counts(wanted, expected):
    assert written(thinker("<think>", "</think>"), reasoning.THINK, False, 3, wanted) == expected


@pytest.mark.parametrize(
    ("end", "opening", "answering"),
    [
        ("<|end|>", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
        ("<|eom|>", " to=self<|message|>", " to=user<|message|>"),
    ],
)
def test_channels(end, opening, answering):
    tokenizer = thinker(end, "<|channel|>", "<|message|>", "<|start|>")
    start = "<|start|>assistant"
    text = written(
        tokenizer, reasoning.HARMONY, True, 3, [f"{opening}abcdef", f"{start}{opening}more", "A long answer"]
    )
    assert text == f"{opening}abc{end}{start}{opening}{end}{start}{answering}A long answer"
