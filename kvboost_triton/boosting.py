"""Makes a transformers model's own `generate` run on an engine.

transformers still reads the arguments, and builds the processors and stopping criteria. Only its decoding loop is ours.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import time
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from kvboost_triton import device as devices
from kvboost_triton.engine import KVBoost
from kvboost_triton.model.sampling import Sampler
from kvboost_triton.options import GenerationMode

# The processors that the sampling kernel stands in for, in transformers' order, each with its attribute and our option.
_ON_THE_KERNEL: dict[type, tuple[str, str] | None] = {
    transformers.RepetitionPenaltyLogitsProcessor: ("penalty", "repetition_penalty"),
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
    transformers.TopKLogitsWarper: ("top_k", "top_k"),
    transformers.TopPLogitsWarper: ("top_p", "top_p"),
    transformers.MinPLogitsWarper: ("min_p", "min_p"),
}
_CACHES = "cache", "past_key_values", "cache_params"
_OF_THE_LOOP = {*_CACHES, "attention_mask", "position_ids", "cache_position", "use_cache", "logits_to_keep"}
Next = Callable[[Tensor, list[bool]], Tensor | None]  # from the batch so far and which rows go on, to their next tokens


class _Boosted(KVBoost):
    _restore: Callable[[], None] | None = None

    def close(self) -> None:
        """Also give the model its own `generate` back."""
        restore, self._restore = self._restore, None
        if restore:
            restore()
        super().close()


def _form(model: Any) -> list[Any]:
    """A model's modules, and the hooks on them that are not transformers' own."""
    modules = list(model.modules())
    hooks = (
        hook for one in modules for table in (one._forward_pre_hooks, one._forward_hooks) for hook in table.values()
    )
    return modules + [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]


class _Generate:
    """Stands in for one model's `generate`."""

    def __init__(self, model: Any, engine: KVBoost) -> None:
        functools.update_wrapper(self, model.generate, updated=())
        self._model, self._warned, form = model, set[str](), _form(model)

        class Looped(type(model)):  # type: ignore[misc]
            def _sample(self, input_ids: Tensor, **arguments: Any) -> Any:
                changed = "modules or hooks that have changed since boost()" if _form(model) != form else None
                if not changed:
                    engine._follow_model()
                self.obstacle = changed or _obstacle(engine, input_ids, self.given, **arguments)
                if not self.obstacle:
                    return _loop(engine, input_ids, **arguments)
                return type(model)._sample(model, input_ids, **arguments)

        Looped.__name__, Looped.__module__, self._looped = type(model).__name__, type(model).__module__, Looped

    def __call__(self, *args: Any, **named: Any) -> Any:
        stand_in = copy.copy(self._model)  # which shares all that the model has
        stand_in.__class__, stand_in.given = self._looped, named
        stand_in.obstacle = "beam search, an assistant or a custom loop"  # unless it comes to our loop
        del stand_in.generate
        result = stand_in.generate(*args, **named)
        if (cause := stand_in.obstacle) and cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"the engine does not take {cause}, so such calls run on transformers", stacklevel=2)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model is not boosted."""
        return functools.partial, (type(self._model).generate, self._model)


def boost(model: Any, tokenizer: Any, **options: Any) -> KVBoost:
    """Run `model.generate`, and so any pipeline of the model, on an engine with these options, until that is closed."""
    if isinstance(earlier := getattr(model, "__dict__", {}).get("generate"), _Generate):
        raise ValueError("this model is boosted already: close its engine first")

    def restore() -> None:
        del model.generate
        vars(model).update({"generate": earlier} if earlier else {})

    engine = _Boosted(model, tokenizer, **options)
    model.generate, engine._restore = _Generate(model, engine), restore
    return engine


def _obstacle(
    engine: KVBoost, input_ids: Tensor, given: Mapping[str, Any], generation_config: Any, **arguments: Any
) -> str | None:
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
    return "a prompt past its context length" if input_ids.shape[1] > engine._limit else None


def _kernel_options(processors: Sequence[Any], config: Any, length: int, ends: list[int]) -> dict[str, Any] | None:
    """The engine's options that do what these processors do; None if there are none."""
    kinds = list(map(type, processors))
    if kinds != [kind for kind in _ON_THE_KERNEL if kind in kinds]:
        return None
    options: dict[str, Any] = {"repetition_penalty": 1, "top_k": 0, "top_p": 1, "min_p": 0, "min_new_tokens": 0}
    for one in processors:
        if getattr(one, "min_tokens_to_keep", 1) != 1 or getattr(one, "filter_value", -torch.inf) > -torch.inf:
            return None
        if (skipped := getattr(one, "prompt_ignore_length", None)) is not None and torch.as_tensor(
            skipped
        ).max() > length:
            return None
        if names := _ON_THE_KERNEL[type(one)]:
            options[names[1]] = getattr(one, names[0])
        elif one.eos_token_id.tolist() != ends:
            return None
        else:
            least = getattr(one, "min_length", None) or getattr(one, "prompt_length_to_skip", 0) + getattr(
                one, "min_new_tokens", 0
            )
            options["min_new_tokens"] = max(options["min_new_tokens"], least - length)
    return options | {"do_sample": bool(config.do_sample), "max_new_tokens": config.max_length - length}


def _penalised(rows: list[list[int]], processors: Sequence[Any]) -> list[list[int]]:
    """What the repetition penalty sees of each row, which has the padding in some releases of transformers."""
    skipped = getattr(next(iter(processors), None), "prompt_ignore_length", None)
    starts = torch.as_tensor(0 if skipped is None else skipped).expand(len(rows)).tolist()
    return [row[start:] for row, start in zip(rows, starts, strict=True)]


@contextlib.contextmanager
def _running_ahead(
    engine: KVBoost, rows: list[list[int]], prompts: list[list[int]], options: dict[str, Any]
) -> Iterator[Next]:
    """The engine chooses the tokens, and does not wait for the loop."""
    requests = [engine._request(prompt, options, time.perf_counter()) for prompt in prompts]
    for request, row in zip(requests, rows, strict=True):  # the penalty covers the tokens that transformers' does
        request.sampler = Sampler(request.options, array("i", row), options["stop_token_ids"])
    generations = engine._start(requests)
    streams = [generation._pieces() for generation in generations]

    def choose(batch: Tensor, going: list[bool]) -> Tensor | None:
        tokens: list[Any] = []
        for generation, stream, goes in zip(generations, streams, going, strict=True):
            tokens.append(next(stream).token if goes else generation.cancel() or 0)  # type: ignore[func-returns-value]
        return None if None in tokens else torch.tensor(tokens, device=batch.device)  # the context's end

    try:
        yield choose
    finally:
        for generation in generations:
            generation.cancel()


def _in_step(
    engine: KVBoost, prompts: list[list[int]], start: int, processors: Any, config: Any, kept: dict[str, list[Tensor]]
) -> Next:
    """The engine gives the logits, a request for each token, and transformers' own processors see the whole batch."""

    def choose(batch: Tensor, going: list[bool]) -> Tensor | None:
        texts = [prompt + answer for prompt, answer in zip(prompts, batch[:, start:].tolist(), strict=True)]
        if max(map(len, texts)) > engine._limit:
            return None
        results: list[Any] = engine.generate_batch(texts, 1, mode=GenerationMode.PREFIX_CACHE)
        logits = torch.stack([torch.from_numpy(result.first_token_logits) for result in results]).to(batch.device)
        scores = processors(batch, logits)
        for name, values in kept.items():
            values.append(scores if name == "scores" else logits)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)

    return choose


def _loop(
    engine: KVBoost,
    batch: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Any:
    config, rows, start = generation_config, batch.tolist(), batch.shape[1]
    lengths = [start] * len(rows) if attention_mask is None else attention_mask.sum(1).long().tolist()
    prompts = [row[-length:] for row, length in zip(rows, lengths, strict=True)]
    ends = [token for one in stopping_criteria if hasattr(one, "eos_token_id") for token in one.eos_token_id.tolist()]
    wanted = config.return_dict_in_generate
    kept: dict[str, list[Tensor]] = {
        name: [] for name in ("scores", "logits") if wanted and getattr(config, f"output_{name}")
    }
    going, options = [True] * len(rows), None if kept else _kernel_options(logits_processor, config, start, ends)
    with devices.on_side_stream(batch.device) as results, contextlib.ExitStack() as stack:
        if options:
            stops = {"ignore_eos": True, "stop_token_ids": [token for token in ends if 0 <= token < engine._vocab_size]}
            choose = stack.enter_context(
                _running_ahead(engine, _penalised(rows, logits_processor), prompts, options | stops)
            )
        else:
            choose = _in_step(engine, prompts, start, logits_processor, config, kept)
        # With no end of text there is no padding, and a row that has stopped goes on for as long as any other does.
        while any(going) and (tokens := choose(batch, going if ends else [True] * len(rows))) is not None:
            if ends:
                tokens = tokens.where(batch.new_tensor(going).bool(), config._pad_token_tensor.to(batch.device))
            batch = torch.cat([batch, tokens[:, None]], 1)
            if streamer is not None:
                streamer.put(tokens.cpu())
            stopped = stopping_criteria(batch, tuple(kept["scores"]) if "scores" in kept else None).tolist()
            going = [goes and not stops_now for goes, stops_now in zip(going, stopped, strict=True)]
        results += [batch, *itertools.chain(*kept.values())]
    if any(going):
        warnings.warn(f"the answer has been cut at the engine's context length, {engine._limit}", stacklevel=2)
    if streamer is not None:
        streamer.end()
    return (
        GenerateDecoderOnlyOutput(sequences=batch, **{name: tuple(one) for name, one in kept.items()})
        if wanted
        else batch
    )
