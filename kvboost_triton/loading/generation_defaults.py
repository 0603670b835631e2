"""What a checkpoint says about generating: where an answer ends, and how to sample."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jinja2
import numpy as np
from transformers import GenerationConfig

from kvboost_triton.loading import files
from kvboost_triton.options import RequestOptions

_APPLIED = "temperature", "repetition_penalty", "top_k", "top_p", "min_p"
# Settings that change what transformers generates and that the engine does not apply, with their neutral values.
_NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1.0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
_ANSWER = "An answer."


class GenerationDefaults(NamedTuple):
    options: dict[str, Any]
    eos: frozenset[int]  # as transformers has it
    chat_eos: frozenset[int]  # those, and every token that ends a turn


def stored(name: str, config: Mapping[str, Any], hub: Mapping[str, Any]) -> GenerationConfig:
    """The settings that the engine looks at, from their own file or else from the config. No others are checked."""
    settings = config
    if path := files.optional_file(name, "generation_config.json", hub):
        try:
            settings = dict(files.read_json(path))
        except (OSError, TypeError, ValueError):
            warnings.warn(f"{path} is damaged, so the defaults and end tokens in it are not used", stacklevel=2)
    generation = GenerationConfig()
    for key in {"eos_token_id", *_APPLIED, *_NOT_APPLIED}.intersection(settings):
        setattr(generation, key, settings[key])
    return generation


def read(model: Any, tokenizer: Any, special: Mapping[int, str], declared: Iterable[int] = ()) -> GenerationDefaults:
    """Gather the defaults, with a warning for those that are not used. `declared` are more tokens that end a turn."""
    settings = model.generation_config
    if ignored := [name for name, off in _NOT_APPLIED.items() if getattr(settings, name, None) not in (None, off)]:
        warnings.warn(
            f"the model's generation config sets {', '.join(ignored)}, which the engine does not apply: "
            "its output may differ from transformers' generate()",
            stacklevel=3,
        )
    options = {name: value for name in _APPLIED if _is_usable(name, value := getattr(settings, name, None))}
    configs = model.config, model.config.get_text_config()
    others = [*(getattr(config, "eos_token_id", None) for config in configs), list(declared)]
    others += [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "eot", "eom")]
    eos = _ids(settings.eos_token_id)
    return GenerationDefaults(options, eos, eos.union(*map(_ids, others), _end_of_turn(tokenizer, special)))


def _is_usable(name: str, value: Any) -> bool:
    if (name, value) == ("top_k", -1):  # vLLM's way to say that it is off
        return False
    try:
        RequestOptions.parse({name: value})
    except ValueError as error:
        warnings.warn(f"a default in the model's generation config is left out: {error}", stacklevel=2)
        return False
    return True


def _ids(given: Any) -> frozenset[int]:
    values = np.ravel(given.tolist() if hasattr(given, "tolist") else given).tolist()
    return frozenset(value for value in values if isinstance(value, int))


def _end_of_turn(tokenizer: Any, special: Mapping[int, str]) -> list[int]:
    """The special token that the chat template puts straight after an answer, if there is one."""
    chat = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _ANSWER}]
    try:
        _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_ANSWER)
    except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError):  # it has none, or wants more
        return []
    first = tokenizer.encode(after.lstrip(), add_special_tokens=False)[:2] if found else []
    return [token for token in first if token in special and after.lstrip().startswith(special[token])][:1]
