"""Builds the tokenizer that a GGUF file describes.

transformers' own needs a config for the file's architecture, and takes a pre-tokenizer that it does not know for
GPT-2's. That of 5.17 also cuts up tokens such as `<think>`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kvboost_triton.checkpoints.gguf_parts import JoinedReader, value_of
from kvboost_triton.checkpoints.gguf_pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

# The values in tokenizer.ggml.token_type.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5

_SPACE = "\u2581"  # as SentencePiece writes it
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}  # where the file does not say
_PHI3_KEEPS_SPACE_AFTER = "<unk>", "<s>", "<|endoftext|>"
# Special in Gemma 4's own tokenizer, but typed as user-defined in its files. A message could forge any that is not.
_GEMMA_4_MARKS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def build(reader: JoinedReader, vocabulary_only: bool = False) -> PreTrainedTokenizerFast:
    """Return the file's tokenizer. With `vocabulary_only` it is not for cutting text, so any pre-tokenizer will do."""
    try:
        return _build(reader, vocabulary_only)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(
            f"the tokenizer in {reader.paths[0]} cannot be used: {error}. "
            "Pass the original model's name or folder as tokenizer= (--tokenizer on the command line)"
        ) from error


def _build(reader: JoinedReader, vocabulary_only: bool) -> PreTrainedTokenizerFast:
    kind = value_of(reader, "tokenizer.ggml.model")
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"its tokenizer.ggml.model is {kind!r}, and the engine reads 'gpt2', 'llama' and 'gemma4'")
    vocabulary = _FileVocabulary(reader, _SENTENCEPIECE_IDS if kind == "llama" else {})
    is_phi3 = kind == "llama" and value_of(reader, "general.architecture") == "phi3"
    if kind == "gpt2":
        pre_tokenizer = PreTokenizer() if vocabulary_only else _pre_tokenizer(reader)
        backend = _byte_level(vocabulary, pre_tokenizer)
        adds_bos = pre_tokenizer.add_bos
    else:
        is_gemma = kind == "gemma4" or value_of(reader, "general.architecture").startswith("gemma")
        adds_space = value_of(reader, "tokenizer.ggml.add_space_prefix", not is_gemma)
        backend = _sentencepiece(vocabulary, adds_space, after_added_tokens=is_phi3)
        adds_bos = True
    marks = _GEMMA_4_MARKS if kind == "gemma4" else ()
    backend.add_tokens(vocabulary.added_tokens(strip_space_after=is_phi3, also_special=marks))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(reader),
        # Gemma 4's own tokenizer adds none, whatever the file says.
        add_bos_token=kind != "gemma4" and value_of(reader, "tokenizer.ggml.add_bos_token", adds_bos),
        add_eos_token=value_of(reader, "tokenizer.ggml.add_eos_token", False),
        **vocabulary.special_tokens,
    )


class _FileVocabulary:
    """Holds a file's tokens, without those at the end that only pad them to the size of the embedding."""

    def __init__(self, reader: JoinedReader, default_ids: dict[str, int]) -> None:
        self._reader = reader
        tokens = value_of(reader, "tokenizer.ggml.tokens")
        if not tokens:
            raise ValueError("it has no tokenizer.ggml.tokens")
        self.special_tokens: dict[str, Any] = {}
        special_ids: dict[str, int] = {}
        for name, key in _SPECIAL_TOKENS.items():
            id_ = value_of(reader, f"tokenizer.ggml.{key}_token_id", default_ids.get(name, -1))
            if 0 <= id_ < len(tokens):  # some converters write -1, signed or not, for none
                self.special_tokens[name] = tokens[id_]
                special_ids[tokens[id_]] = id_

        types = self._per_token("token_type", len(tokens), _NORMAL)
        while types[-1] == _UNUSED and tokens[-1] not in self.special_tokens.values():
            del tokens[-1], types[-1]
        # A token that is listed twice gets the id that the file names for it, or else its last one.
        self.ids: dict[str, int] = {token: id_ for id_, token in enumerate(tokens)} | special_ids
        for id_, token in enumerate(tokens):
            if self.ids[token] != id_:  # this id still needs a token, or those after it would be out of range
                tokens[id_] = f"<|duplicate_{id_}|>"
                types[id_] = _CONTROL
                self.ids[tokens[id_]] = id_
        self._types = dict(zip(tokens, types, strict=True))

    def _per_token(self, key: str, count: int, default: float) -> list[Any]:
        values = value_of(self._reader, f"tokenizer.ggml.{key}", [default] * count)
        if len(values) < count:
            raise ValueError(f"its tokenizer.ggml.{key} has {len(values)} entries for {count} tokens")
        return values[:count]

    def added_tokens(self, strip_space_after: bool, also_special: Collection[str]) -> list[AddedToken]:
        """Return the tokens that stay whole wherever they stand in a text."""
        special = {*self.special_tokens.values(), *also_special}
        return [
            AddedToken(
                token,
                normalized=False,
                special=type_ != _USER_DEFINED or token in special,
                rstrip=strip_space_after and token not in _PHI3_KEEPS_SPACE_AFTER,
            )
            for token, type_ in self._types.items()
            if type_ in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]

    def listed_merges(self) -> list[tuple[str, str]] | None:
        merges = value_of(self._reader, "tokenizer.ggml.merges")
        return merges and [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]

    def merges_from_scores(self) -> list[tuple[str, str]]:
        """Return merges that act as SentencePiece does: it joins the pair that makes the token of the best score."""
        all_scores = self._per_token("scores", len(self.ids), 0.0)
        scores = {token: all_scores[id_] for token, id_ in self.ids.items() if self._types[token] == _NORMAL}
        if len(set(scores.values())) == 1:  # the converter had none, and the earlier token is the commoner one
            scores = {token: -self.ids[token] for token in scores}
        merges = [
            (token[:cut], token[cut:])
            for token in scores
            for cut in range(1, len(token))
            if token[:cut] in scores and token[cut:] in scores
        ]
        # Among equal scores it takes the leftmost pair, so that a run of spaces grows from its start.
        return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def _pre_tokenizer(reader: JoinedReader) -> PreTokenizer:
    name = value_of(reader, "tokenizer.ggml.pre", "default")
    if name == "default":
        raise ValueError("it does not say in tokenizer.ggml.pre how text is cut into words")
    if name not in PRE_TOKENIZERS:
        raise ValueError(f"the engine does not know its pre-tokenizer, tokenizer.ggml.pre = {name!r}")
    return PRE_TOKENIZERS[name]


def _byte_level(vocabulary: _FileVocabulary, pre_tokenizer: PreTokenizer) -> Tokenizer:
    merges = vocabulary.listed_merges()
    if merges is None:
        raise ValueError("it has no tokenizer.ggml.merges")
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
    if pre_tokenizer.nfc:
        backend.normalizer = normalizers.NFC()
    stages: list[Any] = []
    if pre_tokenizer.splits_digits:
        stages.append(pre_tokenizers.Digits(individual_digits=True))
    if pre_tokenizer.pattern:
        stages.append(pre_tokenizers.Split(Regex(pre_tokenizer.pattern), "isolated"))
    stages.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre_tokenizer.pattern))
    backend.pre_tokenizer = pre_tokenizers.Sequence(stages)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: _FileVocabulary, adds_space: bool, after_added_tokens: bool) -> Tokenizer:
    """Return a BPE that acts as SentencePiece does.

    `adds_space` puts a space before the text, and with `after_added_tokens` before each stretch between added tokens.
    """
    merges = vocabulary.listed_merges() or vocabulary.merges_from_scores()
    unknown = vocabulary.special_tokens.get("unk_token")
    backend = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if not adds_space:
        backend.normalizer = normalizers.Replace(" ", _SPACE)
    elif after_added_tokens:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([*decoding, decoders.Strip(" ", left=1)] if adds_space else decoding)
    return backend


def _chat_template(reader: JoinedReader) -> str | dict[str, str] | None:
    """Return the template, or all of them by name where there are others, such as `tool_use`."""
    key = "tokenizer.chat_template"
    default = value_of(reader, key)
    named = {name: value_of(reader, f"{key}.{name}") for name in value_of(reader, "tokenizer.chat_templates", ())}
    return named | {"default": default} if named and default else default
