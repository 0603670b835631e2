"""Says how a byte-level BPE cuts text into words, for each name in a GGUF file's `tokenizer.ggml.pre`."""

from __future__ import annotations

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    pattern: str | None = None  # of a word. None is GPT-2's, which the tokenizers library has built in
    splits_digits: bool = False  # each digit is first cut off alone
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    nfc: bool = False  # text is put into Unicode's composed form first
    add_bos: bool = False  # where the file does not say


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_WORD = _WORD_START + r"\p{L}+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SIGNS_AND_NEWLINES = _SIGNS + r"[\r\n]*"
_SIGNS_AND_SLASHES = _SIGNS + r"[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_GPT4 = _any_of(_CONTRACTION, _WORD, _DIGITS, _SIGNS_AND_NEWLINES, _SPACES)
_GPT4O = _any_of(f"(?:{_CASED_WORD}){_CONTRACTION}?", _DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_TEKKEN = _any_of(_CASED_WORD, _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_QWEN2 = _any_of(_CONTRACTION, _WORD, _DIGIT, _SIGNS_AND_NEWLINES, _SPACES)
_QWEN35 = _any_of(
    _CONTRACTION,
    _WORD_START + r"[\p{L}\p{M}]+",
    _DIGIT,
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    _SPACES,
)

_NAMES = {
    PreTokenizer(): "gpt-2 phi-2 exaone4 granite-docling mellum",
    PreTokenizer(nfc=True): "olmo mpt",
    PreTokenizer(splits_digits=True): "smollm starcoder refact command-r exaone minerva-7b",
    PreTokenizer(_GPT4): "dbrx",
    PreTokenizer(_GPT4, ignore_merges=True): "smaug-bpe glm4 chatglm-bpe",
    PreTokenizer(_GPT4, ignore_merges=True, add_bos=True): "llama-bpe llama3 llama-v3 lfm2 midm-2.0",
    PreTokenizer(_GPT4O): "minimax-m2 kanana2 talkie",
    PreTokenizer(_GPT4O, ignore_merges=True): "gpt-4o llama4",
    PreTokenizer(_TEKKEN, ignore_merges=True, add_bos=True): "tekken pixtral",
    PreTokenizer(_QWEN2): "stablelm2 hunyuan megrez kormo",
    PreTokenizer(_QWEN2, nfc=True): "qwen2 deepseek-r1-qwen f2llmv2",
    PreTokenizer(_QWEN35, nfc=True): "qwen35",
}
PRE_TOKENIZERS = {name: pre_tokenizer for pre_tokenizer, names in _NAMES.items() for name in names.split()}
