"""Finds the tokenizer for a boosted model's engine."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import tokenizers
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from kvboost_triton.options import EngineOptions

_MISSING = "no tokenizer was found beside the model, so {} needs one as the second argument of boost()"


class _MissingTokenizer(PreTrainedTokenizerFast):
    """Stands in where there is none. `model.generate` takes and returns ids, and so does not miss it."""

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(_MISSING.format("a prompt that is text"))

    def apply_chat_template(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(_MISSING.format("a chat"))


def for_engine(model: PreTrainedModel, given: Any, options: EngineOptions) -> Any:
    """Return the tokenizer that was given, that of a processor, or else the one that was saved with the model."""
    if isinstance(given, ProcessorMixin):
        tokenizer = copy.copy(given.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or given.chat_template
        return tokenizer
    if given is not None:
        return given
    if (saved := _saved_with(model)) is not None:
        return saved
    if options.approximate_reuse or (options.speculative_config and options.speculative_config.draft_model_id):
        raise ValueError(_MISSING.format("approximate reuse or a draft model"))
    return _MissingTokenizer(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE({"": 0}, [])))


def _saved_with(model: PreTrainedModel) -> Any:
    if not model.name_or_path:
        return None
    try:
        revision = getattr(model.config, "_commit_hash", None)
        tokenizer = AutoTokenizer.from_pretrained(model.name_or_path, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # For a folder without its files, transformers makes some tokenizers from their special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
