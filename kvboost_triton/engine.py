"""The public methods, and the one place where an engine's parts are put together."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import logging
import numbers
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from kvboost_triton import device as devices
from kvboost_triton.chat_templates import without_mark
from kvboost_triton.hf import adapters, generation_config, hooks, multimodal
from kvboost_triton.hf.generation_config import GenerationDefaults
from kvboost_triton.hf.tokenizer import usable as usable_tokenizer
from kvboost_triton.layers import lora
from kvboost_triton.loading import pretrained, sharding, sizing
from kvboost_triton.loading.draft import load as load_draft
from kvboost_triton.loading.prepare import prepare
from kvboost_triton.loading.watch import Change, ModelWatch
from kvboost_triton.log import WarnOnce
from kvboost_triton.model.shared_weights import IdentityGuard
from kvboost_triton.model.tensor_parallel import place_in_job
from kvboost_triton.options import EngineOptions, GenerationMode, RequestOptions
from kvboost_triton.results import CorrectnessReport, GenerationResult, PromptTooLong, WarmResult
from kvboost_triton.runtime import stats, verify
from kvboost_triton.runtime.fallback import TransformersWorker
from kvboost_triton.runtime.generation import Generation
from kvboost_triton.runtime.request import Request
from kvboost_triton.runtime.scheduler import Scheduler
from kvboost_triton.runtime.worker import Inbox, Worker, wake
from kvboost_triton.speculative.draft_model import DraftModel
from kvboost_triton.text import reasoning
from kvboost_triton.text.detokenizer import Decoder, Detokenizer
from kvboost_triton.text.grammar import Compiler
from kvboost_triton.text.prompts import Prompt, PromptEncoder, split_batch
from kvboost_triton.text.thinking_budget import ThinkingBudget
from kvboost_triton.tiers import make_cache, storage_for

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

T = TypeVar("T")


class _Failure(NamedTuple):
    """Why an engine could not be built for its model."""

    cause: str
    may_pass: bool  # without any change to the model, as a shortage of memory may

    def error(self) -> RuntimeError:
        return RuntimeError(f"the engine could not be built for the model as it is now: {self.cause}")


class _Hooked(NamedTuple):
    model: PreTrainedModel
    hook: str


class KVBoost:
    """Generates with a Hugging Face model, and does not compute again what it has already read.

    Every method is safe from any thread. docs/api.md lists the options.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, **options: Any) -> None:
        loaded = options.pop("_loaded", None) or pretrained.Loaded(model)
        self._options = self._parse(options)
        tokenizer = usable_tokenizer(tokenizer)
        pretrained.check_kind(model)
        self._given_options = options
        self._hub = loaded.hub
        self._adapter_files: dict[str, adapters.AdapterFiles] = {}  # kept only where the model may change
        self._warn_once = WarnOnce()
        self._following = threading.RLock()  # held while the model is checked, and while the engine is built again
        self._checked_at = 0.0
        self._failure: _Failure | None = None  # of the latest attempt to build it
        self._closed = threading.Event()
        self._worker = Worker.stopped()
        self._guard: IdentityGuard | None = None
        self.tokenizer = tokenizer
        self._first_build(loaded._replace(model=model, tokenizer=tokenizer))

    def _first_build(self, loaded: pretrained.Loaded) -> None:
        self._build(loaded)

    def _build(self, loaded: pretrained.Loaded) -> None:
        """Make all parts that depend on the model, and start the scheduler's thread."""
        model = loaded.model
        tokenizer = loaded.tokenizer
        options = self._given_options
        parsed = self._parse(options)
        draft = None
        config = parsed.speculative_config
        # A draft model is loaded first, so that a model which has to be streamed is fitted to what it leaves.
        if config and config.draft_model_id and not (parsed.tensor_parallel and place_in_job()[0]):
            device = devices.resolve(parsed.device or model.device)
            draft = load_draft(os.fspath(config.draft_model_id), parsed, device, tokenizer, loaded.hub)
        if options.get("max_batch_size") is None:
            batch = sizing.matching_batch(loaded, parsed, devices.resolve(parsed.device or model.device))
            parsed = dataclasses.replace(parsed, max_batch_size=batch)
        self._prepared = prepare(loaded, parsed)
        runner = self._prepared.runner
        spec = runner.spec
        module = runner.model.module
        watch = None if loaded.owned else ModelWatch(model, runner, follows_device=parsed.device in (None, "auto"))
        own_template = getattr(tokenizer, "chat_template", None)
        if (template := parsed.chat_template or without_mark(own_template)) != own_template:
            (tokenizer := copy.copy(tokenizer)).chat_template = template
        self.tokenizer = tokenizer
        self._marks = reasoning.marks_of(tokenizer)
        self._vocab_size = spec.vocab_size
        self._grammars = Compiler(tokenizer, spec.vocab_size, self._marks)
        self.backend: str = runner.pool.ops.name
        self.device = spec.device
        self._decoder = Decoder(tokenizer)
        self._read_defaults = functools.partial(
            generation_config.read,
            tokenizer=tokenizer,
            special=self._decoder.special,
            declared=loaded.turn_ends,
            overrides=parsed.override_generation_config,
        )
        self._defaults = self._read_defaults(model)
        if loaded.owned:
            self._defaults.check(samples=False)
        self._limit, limit_name = sizing.length_limit(runner.pool, parsed)
        self._prompts = PromptEncoder(
            tokenizer,
            spec.vocab_size,
            self._limit,
            limit_name,
            loaded.placeholders or multimodal.placeholders(module.config),
            finds_turn_boundaries=bool(spec.states),
        )

        with devices.using(spec.device):
            inbox = Inbox()
            storage = storage_for(runner, parsed, functools.partial(wake, inbox), self._warn_once)
            cache = make_cache(runner, parsed, tokenizer, storage)
            draft_model = DraftModel(draft[0], make_cache(*draft, tokenizer), spec) if draft else None
            scheduler = Scheduler(runner, cache, parsed, draft_model)
        self._guard = storage.guard if storage else None
        self._adapters: Mapping[str, lora.Adapter] = scheduler.adapters
        self._fit_adapter = functools.partial(adapters.fit, shapes=adapters.linear_shapes(module), dtype=spec.dtype)
        self._options = parsed
        self._worker = Worker(scheduler, inbox)
        weakref.finalize(self, self._worker.close)  # which also runs at exit
        self._watch: ModelWatch | None = watch
        devices.hand_over_cores(self.device)

    def _follow_model(self) -> _Hooked | None:
        """Bring the engine up to date with the caller's model. Returns the model if it has foreign hooks."""
        called_at = time.monotonic()
        with self._exclusively():
            watch = self._watch
            if watch is None or (model := watch.model) is None:
                return None
            hook = hooks.foreign_hook(model)
            if not hook and self._checked_at <= called_at:  # or another call has made a check that began after this one
                started_at = time.monotonic()
                self._follow_change(model, watch)
                self._checked_at = started_at
            if self._failure:
                raise RuntimeError(f"the model has {hook}") if hook else self._failure.error()
            overrides = self._options.override_generation_config
            if generation_config.settings_of(model, overrides) != self._defaults.settings:
                self._defaults = self._read_defaults(model)
            return _Hooked(model, hook) if hook else None

    def _follow_change(self, model: PreTrainedModel, watch: ModelWatch) -> None:
        is_due = self._failure.may_pass if self._failure else self._guard and self._guard.has_failed
        try:
            change = Change.MODEL if is_due else watch.check(model)
        except RuntimeError:  # if the CUDA context is lost, this stops the engine, and raises with the way out
            self._worker.call(lambda scheduler: devices.synchronize(scheduler.runner.spec.device))
            raise
        if change is Change.NONE:
            return
        if self._options.tensor_parallel:
            self._failure = _Failure("a tensor_parallel engine cannot follow a change", may_pass=True)
            return
        logging.getLogger("kvboost_triton").info("kvboost-triton: the model has changed, so the cache starts empty")
        if change is Change.VALUES and not self._guard:  # stored KV would need the new weights' identity
            self._worker.call(Scheduler.invalidate_cache)
            return
        self._worker.drain()
        self._stop()
        try:
            self._build(pretrained.Loaded(model, self.tokenizer))
            self._failure = None
            for name, stored in list(self._adapter_files.items()):
                self._add_adapter(name, stored)
        except BaseException as error:
            self._note_failure(model, error)
            raise

    def _note_failure(self, model: PreTrainedModel, error: BaseException) -> None:
        """Leave the engine without its parts, until a later call can build them."""
        self._stop()
        may_pass = isinstance(error, RuntimeError | OSError | MemoryError) or not isinstance(error, Exception)
        self._failure = _Failure(f"{type(error).__name__}: {error}", may_pass)
        self._watch = ModelWatch(model)

    def _exclusively(self) -> contextlib.AbstractContextManager[Any]:
        """Return the lock that every call takes. Its holder may be waiting for the scheduler's thread."""
        self._worker.refuse_own_thread()
        return self._following

    def _stop(self) -> None:
        self._worker.close()
        if self._guard:
            self._guard.close()

    def _call(self, job: Callable[[Scheduler], T]) -> T:
        """Run a job in the scheduler's thread. If the engine is being built again, wait for the new one."""
        with self._exclusively():
            return self._current_worker().call(job)

    def _current_worker(self) -> Worker:
        with self._exclusively():
            if self._failure and not self._worker.alive:
                raise self._failure.error()
            return self._worker

    @classmethod
    def from_pretrained(cls, model_name_or_path: str | os.PathLike[str] | None = None, **options: Any) -> Self:
        """Load a model and its tokenizer from the Hugging Face Hub or from a folder. `tokenizer=` names another."""
        names = [name for name in (model_name_or_path, options.pop("model_name", None)) if name is not None]
        if len(names) != 1 or not isinstance(names[0], str | os.PathLike):
            raise ValueError("from_pretrained() takes one model: a name on the Hugging Face Hub, or a folder")
        hub = {name: options.pop(name) for name in pretrained.HUB_OPTIONS if name in options}
        tokenizer = options.pop("tokenizer", None)
        parsed = cls._parse(options)
        loaded = pretrained.load(os.fspath(names[0]), parsed, hub, tokenizer)
        options = EngineOptions.respell(options) | {"device": devices.resolve(parsed.device)}
        return cls(loaded.model, loaded.tokenizer, _loaded=loaded, **options)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float | None = None,
        do_sample: bool = False,
        **options: Any,
    ) -> GenerationResult:
        """Answer one prompt. `on_token` is called in this thread."""
        options.update(max_new_tokens=max_new_tokens, mode=mode, temperature=temperature, do_sample=do_sample)
        return self._submit(prompt, options, background=False).result()

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        mode: GenerationMode | str = GenerationMode.CHUNK_KV_REUSE,
        temperature: float | None = None,
        do_sample: bool = False,
        **options: Any,
    ) -> Generation:
        """Like `generate`, but returns at once. `on_token` is called in a thread of its own."""
        options.update(max_new_tokens=max_new_tokens, mode=mode, temperature=temperature, do_sample=do_sample)
        return self._submit(prompt, options)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 64,
        temperature: float | Sequence[float] | None = None,
        do_sample: bool | Sequence[bool] = False,
        **options: Any,
    ) -> list[GenerationResult]:
        """Answer several prompts together. Any option may be a list, with one value for each prompt."""
        started = time.perf_counter()
        hooked = self._follow_model()
        options.update(max_new_tokens=max_new_tokens, temperature=temperature, do_sample=do_sample)
        requests = []
        prompts = _listed(prompts)
        for index, settings in enumerate(RequestOptions.spread(options, len(prompts))):
            try:
                requests.append(self._request(prompts[index], settings, started))
            except ValueError as error:
                kind = PromptTooLong if isinstance(error, PromptTooLong) else ValueError
                raise kind(f"prompt {index}: {error}") from error.__cause__
        generations = self._start(requests, hooked)
        try:
            return [generation.result() for generation in generations]
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise

    def warm(
        self,
        prompt: Prompt = "",
        position_offset: int = 0,
        *,
        cache_salt: str | None = None,
        user: str | None = None,
        adapter: str | None = None,
        text: str | None = None,
    ) -> WarmResult:
        """Read a text into the cache. `position_offset` has no effect, and `text` is another name for `prompt`."""
        if isinstance(position_offset, bool) or not isinstance(position_offset, numbers.Integral):
            raise ValueError(
                f"the second argument of warm() is position_offset, a whole number, not {position_offset!r}; "
                "name a salt as cache_salt=..."
            )
        options = {
            "max_new_tokens": 0,
            "mode": GenerationMode.PREFIX_CACHE,
            "cache_salt": cache_salt,
            "user": user,
            "adapter": adapter,
        }
        started = time.perf_counter()
        hooked = self._follow_model()
        request = self._request(prompt if text is None else text, options, started, reply=False)
        result = self._start([request], hooked)[0].result()
        return WarmResult(chunks_stored=request.chunks_stored, token_count=result.prompt_tokens)

    def verify_correctness(
        self, prompts: Sequence[Prompt] | None = None, max_new_tokens: int = 32
    ) -> CorrectnessReport:
        """Answer each prompt greedily, without the cache and then from it. What this caches is dropped again."""
        if max_new_tokens == 0:
            raise ValueError("max_new_tokens must be at least 1, or there is nothing to compare")
        salt = uuid.uuid4().hex
        checks = []
        try:
            for prompt in verify.SAMPLE_PROMPTS if prompts is None else _listed(prompts):
                tokens = self._prompts.encode(prompt).tokens.tolist()
                plain = self.generate(tokens, max_new_tokens, GenerationMode.BASELINE)
                self.warm(tokens, cache_salt=salt)
                if not self._options.exact_only:
                    self._call(lambda scheduler: scheduler.cache.quantise(salt))
                checks.append(verify.compare(plain, self.generate(tokens, max_new_tokens, cache_salt=salt)))
        finally:
            self._call(lambda scheduler: scheduler.cache.forget(salt))
        return CorrectnessReport(checks)

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load a LoRA adapter from a folder or the Hub, in place of any that has the name."""
        if not isinstance(name, str) or not name or not isinstance(path, str | os.PathLike):
            raise ValueError("load_adapter() takes a name for the adapter, and its folder or its name on the Hub")
        if self._options.tensor_parallel:
            raise ValueError("tensor_parallel does not work with adapters: merge the adapter into the model first")
        self._follow_model()
        self._add_adapter(name, adapters.read(os.fspath(path), self._hub))

    def unload_adapter(self, name: str) -> None:
        """Free an adapter. Requests under way finish with it."""
        self._adapter(name)
        self._adapter_files.pop(name, None)
        self._call(lambda scheduler: scheduler.name_adapter(name, None))

    @property
    def alive(self) -> bool:
        """False once the engine is closed or has stopped on an error. It does not wait for a step."""
        if not self._following.acquire(blocking=False):
            return self._watch is not None or self._worker.alive  # it may be between two builds
        try:
            return self._worker.alive or self._failure is not None
        finally:
            self._following.release()

    def cache_stats(self) -> dict[str, float]:
        found, tiers = self._call(
            lambda scheduler: (stats.cache_stats(scheduler.cache), scheduler.cache.store.storage_tiers)
        )
        return found | {name: value for tier in tiers for name, value in tier.stats().items()}

    def paged_stats(self) -> dict[str, float]:
        return self._call(lambda scheduler: stats.paged_stats(scheduler.cache))

    def reset_cache(self) -> None:
        """Forget all cached text, on disk too but not on a shared server, and zero the counters. Requests carry on."""
        self._prompts.segments.clear()
        self._follow_model()
        self._current_worker().wait_for(Scheduler.reset)

    def flush(self) -> None:
        """Wait until all cached text is on disk, and for up to 10 seconds for a shared server."""
        self._current_worker().wait_for(Scheduler.flush)

    def close(self) -> None:
        """Cancel the requests under way, finish writing to disk, and free the memory."""
        with self._exclusively():
            self._watch = None
            self._failure = None
            self._closed.set()
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _get_ready_to_serve(self) -> int:
        """Capture the graphs and index the vocabulary, so that no request waits. Returns how many run at once."""
        with contextlib.suppress(ValueError):  # a request that needs it will say what is wrong with the tokenizer
            self._grammars.prepare()
        self._call(Scheduler.capture_graphs)
        return self._options.max_batch_size

    @classmethod
    def _parse(cls, options: Mapping[str, Any]) -> EngineOptions:
        parsed = EngineOptions.parse(EngineOptions.respell(options))
        return sharding.on_own_device(parsed) if parsed.tensor_parallel else parsed

    def _parse_request(self, options: Mapping[str, Any], of_model: GenerationDefaults | None = None) -> RequestOptions:
        usual = {
            **(of_model or self._defaults).options,
            "exact_only": self._options.exact_only,
            "approximate_reuse": self._options.approximate_reuse,
        }
        defaults = {name: value for name, value in usual.items() if options.get(name) is None}
        parsed = RequestOptions.parse({**options, **defaults})
        for name, tokens in ("logit_bias", parsed.logit_bias), ("stop_token_ids", parsed.stop_token_ids):
            if tokens and max(tokens) >= self._vocab_size:
                raise ValueError(
                    f"{name} has the token id {max(tokens)}, and the model's are 0 to {self._vocab_size - 1}"
                )
        if parsed.suppress_tokens:  # of which transformers passes over those that the model lacks
            known = tuple(token for token in parsed.suppress_tokens if token < self._vocab_size)
            parsed = dataclasses.replace(parsed, suppress_tokens=known)
        return parsed

    def _count(self, prompt: Prompt, options: Mapping[str, Any], reply: bool = True) -> list[int]:
        """The tokens that a request would have, even past the context's end."""
        return self._prompts.unlimited().encode(prompt, self._parse_request(options), reply=reply).tokens.tolist()

    def _count_text(self, text: str, special: bool) -> list[int]:
        return self._prompts.unlimited().tokenize(text, RequestOptions(mode=GenerationMode.BASELINE), special).tolist()

    def _submit(self, prompt: Prompt, options: Mapping[str, Any], background: bool = True) -> Generation:
        started = time.perf_counter()
        hooked = self._follow_model()
        return self._start([self._request(prompt, options, started)], hooked, background)[0]

    def _request(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        started: float,
        reply: bool = True,
        defaults: GenerationDefaults | None = None,
        kind: Callable[..., Any] = Request,
    ) -> Any:
        """Make a request of some kind. `defaults` take the place of the model's."""
        defaults = defaults or self._defaults
        parsed = self._parse_request(options, defaults)
        encoded = self._prompts.encode(prompt, parsed, reply=reply)
        tokens = encoded.tokens
        ending = encoded.ending
        parsed = defaults.completed(parsed, len(tokens), self.device)
        adapter = None if parsed.adapter is None else self._adapter(parsed.adapter)
        chat = ending is not None
        continues = (not chat or parsed.continue_final_message) and tokens[-1] not in self._decoder.special
        text = Detokenizer(self._decoder, parsed.stop, continues)
        eos = frozenset[int]() if parsed.ignore_eos else defaults.chat_eos if chat else defaults.eos
        eos = eos.union(parsed.stop_token_ids)
        constraint = None
        is_open = bool(self._marks and ending is not None and reasoning.is_open(self._marks, ending))
        if parsed.json_schema is not None or parsed.regex is not None:
            constraint = self._grammars.compile(parsed, eos, ending, is_open)
        request = kind(encoded, parsed, text, eos, self._limit, started, adapter, constraint, is_open)
        if (most := parsed.thinking_token_budget) is not None:
            request.sampler.thinking = ThinkingBudget(self.tokenizer, self._marks or reasoning.THINK, is_open, most)
        return request

    def _add_adapter(self, name: str, stored: adapters.AdapterFiles) -> None:
        def is_head(weight: Tensor) -> bool:
            return self._call(lambda scheduler: adapters.is_head(scheduler.runner.model.module, weight))

        adapter = self._fit_adapter(stored, is_head=is_head)
        self._call(lambda scheduler: scheduler.name_adapter(name, adapter))
        if self._watch:
            self._adapter_files[name] = stored

    def _adapter(self, name: str) -> lora.Adapter:
        if not isinstance(name, str) or (adapter := self._adapters.get(name)) is None:
            raise ValueError(f"there is no adapter {name!r}; those loaded are {sorted(dict(self._adapters))}")
        return adapter

    def _start(self, requests: list[Any], hooked: _Hooked | None = None, background: bool = True) -> list[Generation]:
        devices.hand_over_cores(self.device)
        generations: list[Generation] = []
        try:
            with self._exclusively():
                worker = self._fallback_for(hooked) if hooked else self._current_worker()
                generations += [
                    Generation(request.channel, self._canceller(worker, request), worker.refuse_own_thread)
                    for request in requests
                ]
                worker.submit(requests)
            for request, generation in zip(requests, generations, strict=True):
                if request.options.on_token:
                    generation._deliver(request.options.on_token, background=background)
        except KeyboardInterrupt:  # the caller will never get the handles
            for generation in generations:
                generation.cancel()
            raise
        return generations

    def _fallback_for(self, hooked: _Hooked) -> TransformersWorker:
        self._warn_once("hooks", f"the model has {hooked.hook}, so it runs on transformers, without the cache")
        return TransformersWorker(hooked.model, self._closed)

    def _canceller(self, worker: Worker | TransformersWorker, request: Request) -> Callable[[], None]:
        def cancel(engine: KVBoost = self) -> None:  # so that a Generation keeps its engine alive
            worker.cancel(request)

        return cancel


class CPUPagedEngine(KVBoost):
    """The same engine, on the CPU."""

    @classmethod
    def _parse(cls, options: Mapping[str, Any]) -> EngineOptions:
        options = EngineOptions.respell(options)
        if str(options.get("device") or "cpu").lower() not in ("cpu", "auto"):
            raise ValueError(f"CPUPagedEngine runs on the CPU; use KVBoost for device={options['device']!r}")
        return super()._parse({**options, "device": "cpu"})


def _listed(prompts: Any) -> Sequence[Prompt]:
    if isinstance(prompts, Mapping) or getattr(prompts, "ndim", None) == 2:
        return split_batch(prompts)
    if not isinstance(prompts, list | tuple):
        raise ValueError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
    return prompts
