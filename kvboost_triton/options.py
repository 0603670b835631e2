"""The options of an engine and of a request, validated once, where they come in."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

Check = Callable[[Any], Any]
DEFAULT_CACHE_BYTES, DEFAULT_RATIO = 2 << 30, 0.2
_SIZE = re.compile(r"(.*?)\s*((?:[kmgt]i?)?(?:b|bytes)?)\s*", re.IGNORECASE | re.DOTALL)  # a number and a unit


class GenerationMode(StrEnum):
    BASELINE = "baseline"
    PREFIX_CACHE = "prefix_cache"
    CHUNK_KV_REUSE = "chunk_kv_reuse"


class RecomputeStrategy(StrEnum):
    AUTO = "auto"
    QUERY = "query"
    CACHEBLEND = "cacheblend"
    SELECTIVE = "selective"
    NONE = "none"


class _Expected(Exception):
    """A parser's refusal. It holds what the parser would have taken."""


def _integer(low: int, high: float = math.inf) -> Check:
    def parse(value: Any) -> int:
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


def parse_size(name: str, value: Any, least: int = 0) -> int:
    """A number of bytes, from a number or from a text such as 8GB, 8 GiB or 4e9."""
    return _checked(name, _size(least), value)


def _size(least: int) -> Check:
    def parse(value: Any) -> int:
        if isinstance(value, str) and len(value) < 100 and (parts := _SIZE.fullmatch(value)):
            import humanfriendly

            # It is given the unit alone: it would take 8 pages for PiB, and refuse 4e9.
            with contextlib.suppress(ValueError):
                value = float(parts[1]) * humanfriendly.parse_size(f"1 {parts[2]}", binary=True)  # a card's GB are GiB
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not least <= float(value) < math.inf:
            raise _Expected(f"a size such as 8GB, 500 MiB or 4e9{f', of at least {least} byte' if least else ''}")
        return int(float(value))

    return parse


def _choice(*choices: Any) -> Check:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise _Expected("one of " + ", ".join(str(choice) for choice in choices))
        return choices[choices.index(value)]

    return parse


def _dtype(value: Any) -> str | None:
    name = str(value).strip().lower().removeprefix("torch.")
    name = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "float": "float32"}.get(
        name, name
    )
    return None if name == "auto" else _choice("float16", "bfloat16", "float32")(name)


def _device(value: Any) -> str:
    return f"cuda:{value}" if isinstance(value, int) else str(value).strip().lower()


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _Expected("a string")
    return value


def _path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise _Expected("a folder's path or a name")
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib would drop a leading ./)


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


def _opposed(given: str, known: str) -> bool:
    """Whether two similar names ask for opposite things, as min_new_tokens and max_new_tokens do."""
    opposites = ("min", "max"), ("first", "last"), ("top", "bottom")
    if any(one in given and other in known for pair in opposites for one, other in (pair, pair[::-1])):
        return True
    words = known.split("_")
    negations = "no", "not", "non", "un", "in", "dis", "disable", "dont", "skip", "without", "off", "disabled"
    new_words = set(given.split("_")).difference(words)
    return any(word == no or word.removeprefix(no) in words for word in new_words for no in negations)


@dataclass(frozen=True)
class _Validated:
    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check each value. None stands for the default."""
        known = {option.name: option for option in dataclasses.fields(cls)}
        values = {}
        for name, value in given.items():
            if name not in known:
                close = [
                    other for other in difflib.get_close_matches(name, known, cutoff=0.8) if not _opposed(name, other)
                ]
                hint = f"did you mean {close[0]!r}?" if close else "the options are " + ", ".join(known)
                raise ValueError(f"unknown option {name!r}: {hint}")
            if value is not None:
                values[name] = _checked(name, known[name].metadata["parse"], value)
        return cls(**values)


@dataclass(frozen=True)
class StreamingConfig:
    """How much of the device a model may take. With nothing set, it is fitted to the free memory."""

    vram_budget_bytes: int | None = None  # or any size, such as "8GB"
    keep_first_k: int | None = None
    keep_last_k: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(
                    self, name, _checked(name, _size(1) if name == "vram_budget_bytes" else _integer(0), value)
                )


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
    device: str | None = _option(
        None, _device, "cuda, cuda:N, mps or cpu (default: the first of these that is present)"
    )
    dtype: str | None = _option(None, _dtype, "float16, bfloat16 or float32 (default: the checkpoint's; fp32 on CPU)")
    backend: str = _option("auto", _choice("auto", "triton", "torch"), "auto, triton or torch")
    strict: bool = _option(True, _flag, "refuse architectures that are not on the tested list")
    context_length: int | None = _option(None, _integer(1), "the most tokens in a request (default: the model's)")
    chunk_size: int = _option(128, _integer(1), "tokens in a chunk, the unit of hashing and eviction")
    block_size: int = _option(16, _choice(*(1 << power for power in range(9))), "tokens in a page")
    num_blocks: int | None = _option(None, _integer(1), "pages in the pool (default: by free memory)")
    gpu_memory_utilization: float | None = _option(
        None,
        _number(0, 1, above=True),
        "the share of the card's free memory to take, with a batch to match (default: 0.9 for the server)",
    )
    prefill_chunk_size: int = _option(2048, _integer(0), "the most prompt tokens in one step; 0 for no limit")
    max_batch_size: int = _option(32, _integer(1), "the most requests that run at once")
    max_cache_bytes: int | None = _option(None, _size(0), "the most host memory kept for cached text (default: 2 GiB)")
    kv_cache_bits: int = _option(16, _choice(16, 8, 4), "8 or 4 to quantise what leaves the pool; 16 to keep it whole")
    disk_cache_dir: str | None = _option(None, _path, "a folder in which the cache outlives the process")
    disk_cache_bytes: int = _option(16 << 30, _size(0), "the most bytes in that folder")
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
        RecomputeStrategy.AUTO,
        _choice(*RecomputeStrategy),
        "which moved tokens are repaired: auto, query, cacheblend, selective or none",
    )
    recompute_ratio: float | None = _option(
        None, _number(0, 1), "the share of moved tokens to repair (default: auto measures it; otherwise 0.2)"
    )
    exact_only: bool = _option(False, _flag, "use nothing moved or quantised from the cache")
    recompute_overlap: int = _option(16, _integer(0), "the tokens that selective repairs on each side of a seam")
    overlap_k: int = _option(4, _integer(0), "the first tokens of a moved span, which are always repaired")
    sink_tokens: int = _option(4, _integer(0), "the first tokens of a prompt, which never come from a moved span")
    chunk_boundary_window: int = _option(0, _integer(0), "a moved span's edges retreat to punctuation this near")
    streaming_config: StreamingConfig | None = _option(None, _instance(StreamingConfig))
    speculative_config: SpeculativeConfig | None = _option(None, _instance(SpeculativeConfig))
    cuda_graphs: bool = _option(True, _flag, "replay short steps as CUDA graphs")
    tensor_parallel: bool = _option(False, _flag, "split the model among the processes that torchrun has started")

    @staticmethod
    def respell(given: Mapping[str, Any]) -> dict[str, Any]:
        """Turn transformers' `torch_dtype` and `device_map` into `dtype` and `device`."""
        options = dict(given)
        if isinstance(places := options.get("device_map"), Mapping):
            if len(devices := set(map(_device, places.values()))) != 1:
                raise ValueError(f"device_map must name one device, not {sorted(devices)}: see tensor_parallel")
            options["device_map"] = devices.pop()
        elif places == "auto":  # it says only that the library is to choose
            options["device_map"] = None if options.get("device") else places
        for alias, name, parse in ("torch_dtype", "dtype", _dtype), ("device_map", "device", _device):
            if (value := options.pop(alias, None)) is not None and (value := _checked(alias, parse, value)):
                stated = options.get(name)
                if stated is not None and _checked(name, parse, stated) not in (None, value):
                    raise ValueError(f"{alias} is another name for {name}, and the two differ: {value} and {stated}")
                options[name] = value
        return options

    def __post_init__(self) -> None:
        if self.chunk_size % self.block_size:
            raise ValueError(f"chunk_size ({self.chunk_size}) must be a multiple of block_size ({self.block_size})")
        for name in "kv_cache_bits", "disk_cache_dir", "remote_cache_url", "streaming_config":
            if self.tensor_parallel and getattr(self, name) != getattr(EngineOptions, name):
                raise ValueError(f"tensor_parallel does not work with {name}")

    @property
    def has_storage(self) -> bool:
        return bool(self.disk_cache_dir or self.remote_cache_url)

    @property
    def measures_drift(self) -> bool:
        return self.recompute_strategy == RecomputeStrategy.AUTO and self.recompute_ratio is None

    @property
    def repair_ratio(self) -> float:
        """The share of moved tokens that is repaired, where it is not measured."""
        return DEFAULT_RATIO if self.recompute_ratio is None else self.recompute_ratio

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
    exact_only: bool = _option(False, _flag)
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
