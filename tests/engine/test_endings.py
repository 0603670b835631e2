"""Where an answer ends, how it begins, and a checkpoint's own defaults."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.models import byte_tokenizer
from kvboost_triton.text.detokenizer import WINDOW, Decoder, Detokenizer
from tests.support import tiny
from tests.support.reciter import reciter
from tests.support.streamed_text import SENTENCEPIECE, streamed

YES = tiny.TOKENIZER.encode("Y")
NO = tiny.TOKENIZER.encode("N")
END = 258
CHAT = [{"role": "user", "content": "rain?"}]
TURNS = "{% for message in messages %}{{ message.content }}ENDING\n{% endfor %}"


def with_end():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = TURNS.replace("ENDING", "")
    return tokenizer


@pytest.mark.parametrize("where", ["generation config", "config", "eos_token", "eot_token", "template", "nowhere"])
def test_a_chat_ends_at_a_token_wherever_it_is_declared(where, make_engine):
    model = reciter([*YES, END, *NO])
    tokenizer = with_end()
    model.generation_config.eos_token_id = [END, 257] if where == "generation config" else 257
    model.config.eos_token_id = END if where == "config" else None
    if where == "eos_token":
        tokenizer.eos_token = "<|end|>"
    if where == "eot_token":
        tokenizer._set_model_specific_special_tokens({"eot_token": "<|end|>"})
    if where == "template":
        tokenizer.chat_template = TURNS.replace("ENDING", " <|end|>")
    engine = make_engine(model, tokenizer)
    result = engine.generate(CHAT, 3)
    assert (result.output_text, result.finish_reason) == (("YN", "length") if where == "nowhere" else ("Y", "stop"))
    tiny.assert_as_hf(engine.generate([5], 3), model, [5], 3)  # any other prompt ends as it does in transformers


@pytest.mark.parametrize(
    ("stop", "text"), [("<|end|>", "Y"), ("Y<|end|>", ""), ("<|end|>N", "Y"), ("<|end|>Y", "YNY"), ("end", "YNY")]
)
def test_a_special_token_in_a_stop_string(stop, text, make_engine):
    result = make_engine(reciter([*YES, END, *NO]), with_end()).generate("rain?", 5, stop=stop)
    assert (result.output_text, result.finish_reason) == (text, "length" if text == "YNY" else "stop")


def test_a_completion_keeps_its_first_space_and_a_turn_does_not(make_engine, monkeypatch):
    monkeypatch.setattr(SENTENCEPIECE, "chat_template", TURNS)
    model = reciter(SENTENCEPIECE.convert_tokens_to_ids(["▁a", "ab"]), vocab_size=len(SENTENCEPIECE))
    engine = make_engine(model, SENTENCEPIECE)
    assert [engine.generate(prompt, 2).output_text for prompt in ("b", [261], "b</s>", CHAT)] == [" aab"] * 2 + [
        "aab"
    ] * 2


@pytest.mark.parametrize(
    "setting", [{"top_k": -1}, {"top_k": 0.5}, {"top_p": 1.2}, {"min_p": "0.1"}, {"repetition_penalty": 0}], ids=str
)
def test_a_bad_default_in_the_checkpoint_is_left_out(setting, make_engine, llama, recwarn):
    model = tiny.model("llama")
    vars(model.generation_config).update(setting, eos_token_id=["</s>", None])
    engine = make_engine(model)
    assert [next(iter(setting)) in str(warning.message) for warning in recwarn] == [True] * (setting != {"top_k": -1})
    tiny.assert_as_hf(engine.generate([1, 2], 3), llama, [1, 2], 3)
    assert engine.generate([1, 2], 3, do_sample=True).generated_tokens == 3


@pytest.mark.parametrize("tokenizer", [tiny.TOKENIZER, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])
@pytest.mark.parametrize("kind", ["special", "invalid", "unknown"])
def test_decoding_takes_linear_work(kind, tokenizer):
    invalid = tokenizer.convert_tokens_to_ids("<0xFF>" if tokenizer is SENTENCEPIECE else "ÿ")
    token = {"special": tokenizer.eos_token_id, "invalid": invalid, "unknown": 999}[kind]
    decoder = Decoder(tokenizer)
    sizes = []
    decoder.decode = lambda ids, decode=decoder.decode: sizes.append(len(ids)) or decode(ids)
    text = Detokenizer(decoder, ("never",))
    assert "".join([*map(text.add, [token] * 2000), text.finish()]) == "\ufffd" * (2000 if kind == "invalid" else 0)
    assert max(sizes) <= 2 * WINDOW + 1


@given(st.lists(st.tuples(st.sampled_from(["ÿ", "â", "Ĥ", "🦜", "a"]), st.integers(1, 50)), max_size=6))
def test_long_runs_of_bytes_that_are_no_characters_add_up(runs):
    tokenizer = tiny.TOKENIZER
    tokens = []
    for symbol, count in runs:
        tokens += (tokenizer.encode(symbol) if symbol == "🦜" else [tokenizer.convert_tokens_to_ids(symbol)]) * count
    assert "".join(streamed(tokenizer, tokens)) == tokenizer.decode(tokens)
