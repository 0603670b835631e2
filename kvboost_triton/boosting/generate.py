"""The `generate` of a boosted model, which gives each call to the engine or to transformers."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvboost_triton.boosting.loop import decode
from kvboost_triton.engine import KVBoost

_CACHES = "cache", "past_key_values", "cache_params"
_OF_THE_LOOP = {*_CACHES, "attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep"}


class BoostedGenerate:
    """Stands in for one model's `generate`."""

    def __init__(self, model: Any, engine: KVBoost) -> None:
        functools.update_wrapper(self, model.generate, updated=())
        self.engine = engine
        self._model = model
        self._earlier = vars(model).get("generate")
        self._warned: set[str] = set()

        class Looped(type(model)):  # type: ignore[misc]
            def _sample(self, input_ids: Tensor, **arguments: Any) -> Any:
                self.obstacle = (
                    _obstacle_in_call(self.given, **arguments)
                    or _obstacle_in_model(engine)
                    or ("a prompt past its context length" if input_ids.shape[1] > engine._limit else None)
                )
                if not self.obstacle:
                    return decode(engine, input_ids, **arguments)
                return type(model)._sample(model, input_ids, **arguments)

        Looped.__name__ = type(model).__name__
        Looped.__module__ = type(model).__module__
        self._looped = Looped

    def __call__(self, *args: Any, **named: Any) -> Any:
        if self._earlier and getattr(self._earlier, "func", None) is not type(self._model).generate:
            self._warn_once("a model whose generate had been replaced")
            return self._earlier(*args, **named)
        stand_in = copy.copy(self._model)  # which shares all that the model has
        stand_in.__class__ = self._looped
        stand_in.given = named
        stand_in.obstacle = "beam search, an assistant or a custom loop"  # unless it comes to our loop
        vars(stand_in).pop("generate", None)
        result = stand_in.generate(*args, **named)
        if stand_in.obstacle:
            self._warn_once(stand_in.obstacle)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model is not boosted."""
        return functools.partial, (type(self._model).generate, self._model)

    def restore(self) -> None:
        """Give the model the `generate` that it had."""
        if vars(self._model).get("generate") is self:
            del self._model.generate
            vars(self._model).update({"generate": self._earlier} if self._earlier else {})

    def _warn_once(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"the engine does not take {cause}, so such calls run on transformers", stacklevel=3)


def _obstacle_in_model(engine: KVBoost) -> str | None:
    """Bring the engine up to date with its model. Returns why it cannot run that model, if it cannot."""
    try:
        hooked = engine._follow_model()
    except Exception as error:  # whatever has kept the engine from being built, transformers may still run the model
        return f"the model as it is now ({engine._failure.cause if engine._failure else error})"
    return f"a model with {hooked.hook}" if hooked else None


def _obstacle_in_call(given: Mapping[str, Any], generation_config: Any, **arguments: Any) -> str | None:
    """What in a call the engine cannot do."""
    loops = {"logits_processor", "stopping_criteria", "streamer", "tokenizer", *_OF_THE_LOOP}
    mask = arguments.get("attention_mask")
    others = [name for name, value in arguments.items() if name not in loops and (torch.is_tensor(value) or value)]
    others = [name for name in others if not (name.endswith("token_type_ids") and not arguments[name].any())]
    others += [name for name in (*_CACHES, "position_ids") if given.get(name) is not None]
    others += [name for name in ("output_attentions", "output_hidden_states") if getattr(generation_config, name)]
    if others:
        return others[0]
    if mask is not None and not ((mask[:, 1:] >= mask[:, :-1]).all() and mask[:, -1].all()):
        return "padding on the right"
    return None
