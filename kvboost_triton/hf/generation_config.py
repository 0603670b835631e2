"""Reads a model's generation config: where an answer ends, and how its tokens are chosen.

Each setting that changes what transformers generates is applied, or refused by name. The exceptions are the arguments
of a call, which have defaults of their own: `do_sample`, and the length and the number of the answers.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
import transformers
from transformers import GenerationConfig

from kvboost_triton.hf import files
from kvboost_triton.options import RequestOptions

# Settings that are the defaults of request options, with those options' names.
_OPTIONS = {
    "temperature": "temperature",
    "repetition_penalty": "repetition_penalty",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "min_new_tokens": "min_new_tokens",
    "suppress_tokens": "suppress_tokens",
    "begin_suppress_tokens": "begin_suppress_tokens",
    "stop_strings": "stop",
}
# Settings that transformers' own processors apply.
_PROCESSED = "sequence_bias", "no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"
# Settings that the engine cannot apply, each with the value at which it has no effect.
_REFUSED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
}
_REFUSED_IN_SAMPLING: dict[str, Any] = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
SETTINGS = "eos_token_id", "min_length", *_OPTIONS, *_PROCESSED, *_REFUSED, *_REFUSED_IN_SAMPLING
_ANSWER = "An answer."


class GenerationDefaults(NamedTuple):
    """Holds what a model's generation config means for its requests."""

    settings: Mapping[str, Any] = {}  # those of the generation config that are set
    options: Mapping[str, Any] = {}  # the defaults of request options
    eos: frozenset[int] = frozenset()  # as transformers has it
    chat_eos: frozenset[int] = frozenset()  # those, and every token that ends a turn

    def check(self, samples: bool) -> None:
        """Refuse the settings that would change a greedy or a sampled answer, and that the engine cannot apply."""
        refused = _REFUSED | _REFUSED_IN_SAMPLING if samples else _REFUSED
        for name, neutral in refused.items():
            if self.settings.get(name, neutral) != neutral:
                raise ValueError(
                    f"the model's generation config sets {name}={self.settings[name]!r}, which the engine cannot "
                    f"apply. To go without it, make the engine with override_generation_config={{{name!r}: None}}, "
                    f"or with --override-generation-config '{{\"{name}\": null}}'"
                )

    def completed(self, options: RequestOptions, prompt_length: int, device: torch.device) -> RequestOptions:
        """Add to a request's options the settings that depend on its prompt's length, or that need a processor."""
        if options.max_new_tokens:
            self.check(options.samples)
        if self.settings.get("min_length") and not (options.min_new_tokens or "min_new_tokens" in self.settings):
            options = dataclasses.replace(options, min_new_tokens=max(0, self.settings["min_length"] - prompt_length))
        if "forced_eos_token_id" in self.settings and options.min_new_tokens >= options.max_new_tokens > 0:
            options = dataclasses.replace(options, min_new_tokens=options.max_new_tokens - 1)
        if processors := tuple(self._processors(prompt_length + options.max_new_tokens, device)):
            options = dataclasses.replace(options, logits_processor=processors + options.logits_processor)
        return options

    def _processors(self, max_length: int, device: torch.device) -> Iterator[Callable[..., Any]]:
        """Yield the logits processors that the settings ask for, in transformers' order."""
        settings = self.settings
        if settings.get("sequence_bias"):
            yield transformers.SequenceBiasLogitsProcessor(settings["sequence_bias"])
        if settings.get("no_repeat_ngram_size"):
            yield transformers.NoRepeatNGramLogitsProcessor(settings["no_repeat_ngram_size"])
        if settings.get("bad_words_ids"):
            yield transformers.NoBadWordsLogitsProcessor(settings["bad_words_ids"], sorted(self.eos) or None)
        if "forced_bos_token_id" in settings:
            yield transformers.ForcedBOSTokenLogitsProcessor(settings["forced_bos_token_id"])
        if "forced_eos_token_id" in settings:
            yield transformers.ForcedEOSTokenLogitsProcessor(max_length, settings["forced_eos_token_id"], str(device))


def stored(name: str, config: Mapping[str, Any], hub: Mapping[str, Any]) -> GenerationConfig:
    """Read the settings from their own file, or else from the config and its `text_config`, as transformers does."""
    levels = config.get("text_config") or {}, config
    settings = {key: value for level in levels for key, value in level.items() if value is not None}
    if path := files.optional_file(name, "generation_config.json", hub):
        try:
            settings = dict(files.read_json(path))
        except (OSError, TypeError, ValueError) as error:
            warnings.warn(
                f"{path} is damaged, so the defaults and end tokens in it are not used: {error}", stacklevel=2
            )
    generation = GenerationConfig()
    for key in settings.keys() & SETTINGS:
        setattr(generation, key, settings[key])
    return generation


def settings_of(model: Any, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the settings of a model's generation config that are set and can change an answer."""
    if unknown := (overrides or {}).keys() - set(SETTINGS):
        raise ValueError(f"override_generation_config takes {', '.join(SETTINGS)}, and not {min(unknown)!r}")
    settings = {name: getattr(model.generation_config, name, None) for name in SETTINGS} | dict(overrides or {})
    return {name: _plain(value) for name, value in settings.items() if value is not None}


def read(
    model: Any,
    tokenizer: Any,
    special: Mapping[int, str],
    declared: Iterable[int] = (),
    overrides: Mapping[str, Any] | None = None,
) -> GenerationDefaults:
    """Return a model's defaults. `declared` are more tokens that end a turn."""
    settings = settings_of(model, overrides)
    given = {option: settings[name] for name, option in _OPTIONS.items() if name in settings}
    options = {name: value for name, value in given.items() if _is_usable(name, value)}
    configs = model.config, model.config.get_text_config()
    others = [*(getattr(config, "eos_token_id", None) for config in configs), list(declared)]
    others += [getattr(tokenizer, f"{name}_token_id", None) for name in ("eos", "eot", "eom")]
    eos = _ids(settings.get("eos_token_id"))
    return GenerationDefaults(settings, options, eos, eos.union(*map(_ids, others), _end_of_turn(tokenizer, special)))


def _plain(value: Any) -> Any:
    """Return a value without tensors, and a copy of it if it could be changed in place."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.copy() if isinstance(value, dict) else value


def _is_usable(name: str, value: Any) -> bool:
    """Return whether a default is valid as a request option, and warn if it is not."""
    if (name, value) == ("top_k", -1):  # vLLM's way to say that it is off
        return False
    try:
        RequestOptions.parse({name: value})
    except ValueError as error:
        warnings.warn(f"a default in the model's generation config is left out: {error}", stacklevel=2)
        return False
    return True


def _ids(given: Any) -> frozenset[int]:
    return frozenset(value for value in np.ravel(_plain(given)).tolist() if isinstance(value, int))


def _end_of_turn(tokenizer: Any, special: Mapping[int, str]) -> list[int]:
    """Return the special token that the chat template puts straight after an answer, if there is one."""
    chat = [{"role": "user", "content": "A question?"}, {"role": "assistant", "content": _ANSWER}]
    try:
        _, found, after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_ANSWER)
    except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError):  # it has none, or wants more
        return []
    first = tokenizer.encode(after.lstrip(), add_special_tokens=False)[:2] if found else []
    return [token for token in first if token in special and after.lstrip().startswith(special[token])][:1]
