"""A text that is tokenised in remembered segments gets the tokenizer's own ids."""

import functools
import string
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from kvboost_triton.text import token_cache
from kvboost_triton.text.token_cache import Audience, TokenCache, safe_cuts
from tests.support import tiny

PIECES = [
    *"ab T\n\r\t,.'1é語。\u0301\u2581🦜",
    "the",
    " the",
    "  ",
    "'s",
    "'ll",
    "1234",
    "\n\n",
    "<s>",
    "</s>",
    "<m>",
    "мир",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=40).map("".join)
BYTES = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
QWEN, LLAMA3 = (
    pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES(use_regex=False)])
    for pattern in sorted(token_cache._WORD_PATTERNS, key=len)
)
SPACES = normalizers.Replace(" ", "\u2581")


def trained(splitter, normalizer=None, learning=None, added=(), letters=string.ascii_letters):
    """`learning` splits the text while the merges are learned."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = learning or splitter
    corpus = [first + second + third for first in PIECES for second in PIECES for third in PIECES[::3]]
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=list(letters), special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    tokenizer.add_tokens([AddedToken("<m>", lstrip=True, rstrip=True), *added])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


SAFE = {
    "GPT-2": lambda: trained(BYTES()),
    "Qwen": lambda: trained(QWEN, normalizers.NFC()),
    "Llama 3": lambda: trained(LLAMA3),
    "Mistral": lambda: trained(
        pre_tokenizers.Metaspace(prepend_scheme="first", split=False), learning=pre_tokenizers.Metaspace()
    ),
    "Gemma": lambda: trained(pre_tokenizers.Split(" ", "merged_with_previous"), SPACES, pre_tokenizers.Metaspace()),
}
UNSAFE = {
    "merges across spaces": lambda: trained(pre_tokenizers.Metaspace(split=False)),
    "a prefix for every text": lambda: trained(
        None, normalizers.Sequence([normalizers.Prepend("\u2581"), SPACES]), pre_tokenizers.Metaspace()
    ),
    "a space for every text": lambda: trained(BYTES(add_prefix_space=True)),
    "no words": lambda: trained(BYTES(use_regex=False)),
    "stripping": lambda: trained(BYTES(), normalizers.Strip()),
    "an added token of two words": lambda: trained(BYTES(), added=["a b"]),
    "an added token that takes the space": lambda: trained(BYTES(), added=[AddedToken("the", rstrip=True)]),
}


def assert_own_ids(tokenizer):
    encoder = TokenCache(tokenizer)

    @settings(max_examples=300)
    @given(TEXTS, TEXTS, st.integers(1, 9), st.booleans())
    def check(known, rest, size, special):
        with mock.patch.object(token_cache, "SEGMENT_CHARS", size):
            for text in known, known + rest:
                assert encoder.encode(text, special).tolist() == tokenizer.encode(text, add_special_tokens=special)

    check()
    return encoder


@pytest.mark.parametrize("name", SAFE)
def test_known_kinds_are_cut(name):
    assert len(assert_own_ids(SAFE[name]())._known) > 300


def test_smollm(smol):
    assert len(assert_own_ids(smol[1])._known) > 300


@pytest.mark.parametrize("name", UNSAFE)
def test_any_other_is_run_whole_and_has_to_be(name):
    tokenizer = UNSAFE[name]()
    text = "the the,a b a\nb the a"
    assert safe_cuts(tokenizer) is None
    with mock.patch.object(token_cache, "SEGMENT_CHARS", 1):
        assert TokenCache(tokenizer).encode(text, True).tolist() == tokenizer.encode(text)
        with mock.patch.object(token_cache, "safe_cuts", lambda tokenizer: token_cache._AFTER_A_WORD):
            assert TokenCache(tokenizer).encode(text, True).tolist() != tokenizer.encode(text)


def test_only_the_new_part_is_tokenised_and_only_within_a_salt(engine, monkeypatch):
    read = []
    run = TokenCache._run
    monkeypatch.setattr(token_cache, "SEGMENT_CHARS", 50)
    monkeypatch.setattr(
        TokenCache, "_run", lambda self, text, *rest: read.append("".join(text)) or run(self, text, *rest)
    )
    known = "".join(f"{number} words " for number in range(120))
    for salt, ending in (None, "one"), (None, "two"), ("other", "two"):
        assert engine.generate(known + ending, 1, cache_salt=salt).prompt_tokens == len(known) + 3
    assert len(read[0]) == len(read[2]) == len(known) + 3
    assert len(read[1]) < 60


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(token_cache, "MAX_CHARS", 20_000)
    encoder = TokenCache(SAFE["GPT-2"]())
    encoder.encode("".join(f"{number} words " for number in range(9000)), False)
    assert 10_000 < sum(len(text) for _, text in encoder._known) <= 20_000


def test_sentencepiece_has_to_know_every_letter():
    assert safe_cuts(trained(None, SPACES, pre_tokenizers.Metaspace())) is not None
    assert safe_cuts(trained(None, SPACES, pre_tokenizers.Metaspace(), letters="")) is None


def test_a_salt_is_kept_only_as_a_digest():
    segments = TokenCache(tiny.TOKENIZER)
    text = "some words " * 300
    for salt in "a" * 10_000, "b" * 10_000, "\ud800":
        segments.encode(text, False, Audience(salt))
    assert sorted(map(len, {salt for salt, _ in segments._known})) == [32] * 3
