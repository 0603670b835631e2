"""The options of an engine and of a request, validated once, where they come in."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

Check = Callable[[Any], Any]
DEFAULT_CACHE_BYTES = 2 << 30


class GenerationMode(StrEnum):
    BASELINE = "baseline"
    PREFIX_CACHE = "prefix_cache"
    CHUNK_KV_REUSE = "chunk_kv_reuse"


class RecomputeStrategy(StrEnum):
    QUERY = "query"
    CACHEBLEND = "cacheblend"
    SELECTIVE = "selective"
    NONE = "none"


class _Expected(Exception):
    """A parser's refusal. It holds what the parser would have taken."""


def _integer(low: int, high: float = math.inf) -> Check:
    def parse(value: Any) -> int:
        # A whole float is welcome: byte counts get written as 4e9.
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (real and low <= value <= high and value % 1 == 0):
            raise _Expected(
                f"a whole number, {low} or more" if high == math.inf else f"a whole number, {low} to {high}"
            )
        return int(value)

    return parse


def _number(low: float, high: float = math.inf, *, above: bool = False) -> Check:
    def parse(value: Any) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        if not (real and low <= value <= high) or (above and value == low):
            start = f"above {low}" if above else f"at least {low}"
            raise _Expected(f"a finite number {start}" + (f" and at most {high}" if high < math.inf else ""))
        return float(value)

    return parse


def _choice(*choices: Any) -> Check:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise _Expected("one of " + ", ".join(str(choice) for choice in choices))
        return choices[choices.index(value)]

    return parse


def _dtype(value: Any) -> str | None:
    name = str(value).removeprefix("torch.")
    name = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(name, name)
    return None if name == "auto" else _choice("float16", "bfloat16", "float32")(name)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _Expected("a string")
    return value


def _path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise _Expected("a folder's path or a name")
    return path


def _server(value: Any) -> str:
    if not isinstance(value, str) or not value.startswith(("redis://", "rediss://")):
        raise ValueError(
            "remote_cache_url must be a string that begins with redis:// or rediss://"
        )  # and is not quoted
    return value


def _callable(value: Any) -> Any:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise _Expected("a plain function (for async code, iterate over submit())")
    return value


def _stop(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(item, str) and item for item in strings):
        raise _Expected("a string or a list of strings, none of them empty")
    return tuple(strings)


def _tools(value: Any) -> tuple[Mapping[str, Any], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise _Expected("a list of JSON schemas, as dicts")
    return tuple(value)


_flag = _choice(True, False)


def _checked(name: str, parse: Check, value: Any) -> Any:
    try:
        return parse(value)
    except _Expected as expected:
        raise ValueError(f"{name} must be {expected}, not {value!r:.80}") from None


def _option(default: Any, parse: Check, meaning: str = "") -> Any:
    return field(default=default, metadata={"parse": parse, "help": meaning})


@dataclass(frozen=True)
class _Validated:
    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check each value. None stands for the default."""
        known = {option.name: option for option in dataclasses.fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
                hint = f"did you mean {close[0]!r}?" if close else "the options are " + ", ".join(known)
                raise ValueError(f"unknown option {name!r}: {hint}")
            if value is not None:
                values[name] = _checked(name, known[name].metadata["parse"], value)
        return cls(**values)


@dataclass(frozen=True)
class StreamingConfig:
    """How much of the device a model may take. With nothing set, it is fitted to the free memory."""

    vram_budget_bytes: int | None = None
    keep_first_k: int | None = None
    keep_last_k: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _checked(name, _integer(1 if name == "vram_budget_bytes" else 0), value))


@dataclass(frozen=True)
class SpeculativeConfig:
    """Where drafts come from: a smaller model with the same tokenizer or, with none, the text so far."""

    draft_model_id: str | os.PathLike[str] | None = None
    draft_k: int = 5  # the most tokens in a draft

    def __post_init__(self) -> None:
        if self.draft_model_id is not None:
            object.__setattr__(self, "draft_model_id", _checked("draft_model_id", _path, self.draft_model_id))
        object.__setattr__(self, "draft_k", _checked("draft_k", _integer(1, 32), self.draft_k))


def _instance(kind: type) -> Check:
    def parse(value: Any) -> Any:
        if not isinstance(value, kind):
            raise _Expected(f"a {kind.__name__}")
        return value

    return parse


@dataclass(frozen=True)
class EngineOptions(_Validated):
    device: str | None = _option(None, str, "cuda, cuda:N, mps or cpu (default: the first of these that is present)")
    dtype: str | None = _option(None, _dtype, "float16, bfloat16 or float32 (default: the checkpoint's; fp32 on CPU)")
    backend: str = _option("auto", _choice("auto", "triton", "torch"), "auto, triton or torch")
    strict: bool = _option(True, _flag, "refuse architectures that are not on the tested list")
    chunk_size: int = _option(128, _integer(1), "tokens in a chunk, the unit of hashing and eviction")
    block_size: int = _option(16, _choice(*(1 << power for power in range(9))), "tokens in a page")
    num_blocks: int | None = _option(None, _integer(1), "pages in the pool (default: by free memory)")
    prefill_chunk_size: int = _option(2048, _integer(0), "the most prompt tokens in one step; 0 for no limit")
    max_batch_size: int = _option(32, _integer(1), "the most requests that run at once")
    max_cache_bytes: int | None = _option(
        None, _integer(0), "the most host memory kept for cached text (default: 2 GiB)"
    )
    kv_cache_bits: int = _option(16, _choice(16, 8, 4), "8 or 4 to quantise what leaves the pool; 16 to keep it whole")
    disk_cache_dir: str | None = _option(None, _path, "a folder in which the cache outlives the process")
    disk_cache_bytes: int = _option(16 << 30, _integer(0), "the most bytes in that folder")
    remote_cache_url: str | None = field(
        default=None,
        repr=False,
        metadata={"parse": _server, "help": "redis://... or rediss://..., for a cache that replicas share"},
    )
    remote_cache_ttl: int = _option(
        86_400, _integer(1, 1 << 31), "the seconds for which it keeps text that is not used"
    )
    max_chunks: int | None = _option(None, _integer(0), "the most chunks kept in memory (default: no limit)")
    recency_window_chunks: int = _option(8, _integer(0), "how many of the latest chunks are evicted last")
    recompute_strategy: RecomputeStrategy = _option(
        RecomputeStrategy.QUERY,
        _choice(*RecomputeStrategy),
        "which moved tokens are repaired: query, cacheblend, selective or none",
    )
    recompute_ratio: float = _option(0.2, _number(0, 1), "the share of moved tokens that query and cacheblend repair")
    recompute_overlap: int = _option(16, _integer(0), "the tokens that selective repairs on each side of a seam")
    overlap_k: int = _option(4, _integer(0), "the first tokens of a moved span, which are always repaired")
    sink_tokens: int = _option(4, _integer(0), "the first tokens of a prompt, which never come from a moved span")
    chunk_boundary_window: int = _option(0, _integer(0), "a moved span's edges retreat to punctuation this near")
    streaming_config: StreamingConfig | None = _option(None, _instance(StreamingConfig))
    speculative_config: SpeculativeConfig | None = _option(None, _instance(SpeculativeConfig))
    cuda_graphs: bool = _option(True, _flag, "replay short steps as CUDA graphs")
    tensor_parallel: bool = _option(False, _flag, "split the model among the processes that torchrun has started")

    def __post_init__(self) -> None:
        if self.chunk_size % self.block_size:
            raise ValueError(f"chunk_size ({self.chunk_size}) must be a multiple of block_size ({self.block_size})")
        for name in "kv_cache_bits", "disk_cache_dir", "remote_cache_url", "streaming_config":
            if self.tensor_parallel and getattr(self, name) != getattr(EngineOptions, name):
                raise ValueError(f"tensor_parallel does not work with {name}")

    @property
    def host_bytes(self) -> int:
        """The budget for cached text in host memory."""
        return DEFAULT_CACHE_BYTES if self.max_cache_bytes is None else self.max_cache_bytes


@dataclass(frozen=True)
class RequestOptions(_Validated):
    max_new_tokens: int = _option(64, _integer(0), "the most tokens to generate")
    mode: GenerationMode = _option(
        GenerationMode.CHUNK_KV_REUSE, _choice(*GenerationMode), "baseline, prefix_cache or chunk_kv_reuse"
    )
    temperature: float = _option(1.0, _number(0), "used when sampling; 0 is greedy")
    do_sample: bool = _option(False, _flag, "sample, instead of taking the likeliest token")
    top_p: float = _option(1.0, _number(0, 1), "sample from the likeliest tokens that add up to this probability")
    top_k: int = _option(0, _integer(0), "sample from this many of the likeliest tokens; 0 for all")
    min_p: float = _option(0.0, _number(0, 1), "leave out tokens less likely than this share of the likeliest")
    repetition_penalty: float = _option(1.0, _number(0, above=True), "above 1, weakens tokens already in the text")
    presence_penalty: float = _option(0.0, _number(-2, 2), "taken off the logit of each token already generated")
    frequency_penalty: float = _option(0.0, _number(-2, 2), "the same, for each time that it was generated")
    seed: int | None = _option(None, _integer(-(1 << 63), (1 << 64) - 1), "makes sampling repeatable")
    stop: tuple[str, ...] = _option((), _stop, "end the answer before this text")
    logprobs: int | None = _option(None, _integer(0, 100))
    on_token: Callable[[int], object] | None = _option(None, _callable)
    cache_salt: str | None = _option(None, _text)
    adapter: str | None = _option(None, _text)
    exact_only: bool = _option(False, _flag, "use nothing moved or quantised from the cache")
    tools: tuple[Mapping[str, Any], ...] = _option((), _tools)

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @staticmethod
    def spread(given: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
        """The options of each prompt in a batch. A list holds a value for each, but for stop strings and tools."""
        spread: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, value in given.items():
            item = {"stop": str, "tools": Mapping}.get(name)
            listed = isinstance(value, list | tuple) and not (item and all(isinstance(entry, item) for entry in value))
            if listed and len(value) != count:
                raise ValueError(f"{name} has {len(value)} values for {count} prompts")
            for index, options in enumerate(spread):
                options[name] = value[index] if listed else value
        return spread
