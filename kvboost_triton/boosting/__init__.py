"""Makes a transformers model's own `generate` run on an engine.

transformers still reads the arguments, and builds the processors and stopping criteria. Only its decoding loop is ours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import transformers

from kvboost_triton.boosting import tokenizer as tokenizers
from kvboost_triton.boosting.generate import BoostedGenerate
from kvboost_triton.engine import KVBoost
from kvboost_triton.hf import foreign_code, hooks, support
from kvboost_triton.loading import pretrained


class _BoostedEngine(KVBoost):
    _restore: Callable[[], None] | None = None

    def _first_build(self, loaded: pretrained.Loaded) -> None:
        """A model that other libraries have added to may have to run on transformers, until it changes."""
        model = loaded.model
        support.check_config(model.config, self._options.strict)
        try:
            self._build(loaded)
        except Exception as error:
            if not (hooks.foreign_hook(model) or foreign_code.has_peft_layers(model)):
                raise
            self._note_failure(model, error)

    def close(self) -> None:
        """Also give the model its own `generate` back."""
        restore = self._restore
        self._restore = None
        if restore:
            restore()
        super().close()


def boost(model: Any, tokenizer: Any = None, **options: Any) -> KVBoost:
    """Run `model.generate`, and so any pipeline of the model, on an engine with these options, until that is closed.

    `model` may also be a pipeline, a PeftModel or a compiled model, and `tokenizer` may be a processor.
    """
    if isinstance(model, transformers.Pipeline):
        tokenizer = next((one for one in (tokenizer, model.tokenizer, model.processor) if one is not None), None)
        model = model.model
    model = hooks.unwrapped(model)
    pretrained.check_kind(model)
    tokenizer = tokenizers.for_engine(model, tokenizer, _BoostedEngine._parse(options))
    if isinstance(boosted := vars(model).get("generate"), BoostedGenerate):
        boosted.engine.close()

    engine = _BoostedEngine(model, tokenizer, **options)
    model.generate = BoostedGenerate(model, engine)
    engine._restore = model.generate.restore
    return engine
