"""One request: its tokens, how far it has got, and the answer that it is building."""

from __future__ import annotations

import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvboost_triton.batch import Ints, Tokens
from kvboost_triton.cache.store import Chain
from kvboost_triton.cache.windows import Span
from kvboost_triton.kv.overflow import Overflow
from kvboost_triton.layers.lora import Adapter
from kvboost_triton.model.sampling import Choice, Sampler
from kvboost_triton.model.step import Rows
from kvboost_triton.options import GenerationMode, RequestOptions
from kvboost_triton.results import GenerationResult, Origin, Piece, TokenLogprob
from kvboost_triton.reuse.revisits import History
from kvboost_triton.runtime.generation import Channel
from kvboost_triton.text.detokenizer import Detokenizer


def _reused(origins: NDArray[np.uint8]) -> NDArray[np.bool_]:
    # Against an enum, rather than its value, NumPy would first widen the array.
    return (origins == Origin.PREFIX.value) | (origins == Origin.MOVED.value)


@dataclass(eq=False)
class Placement:
    """A running request's place in the pool."""

    root: bytes
    long_rope: bool
    pages: Tokens = field(default_factory=lambda: array("i"))
    computed: int = 0  # every position below this has its final KV in the pages
    origins: NDArray[np.uint8] = field(
        default_factory=lambda: np.zeros(0, np.uint8)
    )  # of the tokens it was placed with
    spans: list[Span] = field(default_factory=list)  # moved in, and waiting for their repair to be chosen
    todo: Ints | None = None  # the positions left to compute, where some are skipped
    chains: list[Chain] = field(default_factory=list)  # the first is the prefix
    norms: array[float] = field(default_factory=lambda: array("f"))  # of the keys that it computed, by position
    history: History = field(default_factory=History)
    overflow: Overflow | None = None  # set where the pool is too small for it

    def pending(self, request: Request) -> Ints:
        """The positions that can be computed now."""
        if self.todo is not None:
            return self.todo
        stop = self.spans[0].start if self.spans else len(request.tokens)
        if self.overflow and self.computed < self.overflow.start:
            stop = self.overflow.start
        return np.arange(self.computed, stop, dtype=np.int32)

    def rows(self, request: Request, positions: NDArray[np.integer]) -> Rows:
        tokens = np.frombuffer(request.tokens, dtype=np.int32)[positions]
        wants_logits = request.generates and int(positions[-1]) + 1 == len(request.tokens)
        overflow = self.overflow if self.overflow and positions[0] >= self.overflow.start else None
        return Rows(tokens, positions.astype(np.int32), self.pages, wants_logits, self.long_rope, overflow)

    def rows_ahead(self, request: Request, draft: Sequence[int] = ()) -> Rows:
        """The request's last token and a draft of the next ones, each with logits."""
        last, count = len(request.tokens) - 1, 1 + len(draft)
        tokens, positions = np.array([request.tokens[last], *draft], np.int32), np.arange(last, last + count, dtype="i")
        overflow = self.overflow if self.overflow and last >= self.overflow.start else None
        return Rows(tokens, positions, self.pages, count, self.long_rope, overflow)

    def advance(self, positions: Ints, norms: NDArray[np.float32] | float = 0.0) -> None:
        self.norms.frombytes(bytes(4 * max(0, int(positions[-1]) + 1 - len(self.norms))))
        np.frombuffer(self.norms, dtype=np.float32)[positions] = norms
        rest = self.todo[len(positions) :] if self.todo is not None else positions[:0]
        self.todo, self.computed = (rest, int(rest[0])) if len(rest) else (None, int(positions[-1]) + 1)

    def advance_by_one(self, norm: float) -> None:
        """For a token of the answer, before which all is computed."""
        self.norms.frombytes(bytes(4 * (self.computed - len(self.norms))))
        self.norms.append(norm)
        self.todo, self.computed = None, self.computed + 1


class Request:
    """Made by the caller's thread, and from then on touched only by the scheduler's."""

    def __init__(
        self,
        prompt: Tokens,
        options: RequestOptions,
        text: Detokenizer,
        eos: frozenset[int],
        limit: int,
        started: float,
        adapter: Adapter | None = None,
    ) -> None:
        self.adapter = adapter
        self.looked_up = False  # on a shared server, which is asked once
        self.tokens = prompt[:]  # the prompt, then the answer
        self.prompt_length = len(prompt)
        self.options = options
        self.sampler = Sampler(options, prompt)
        self.channel = Channel()
        self.origins = np.zeros(len(prompt), dtype=np.uint8)
        self.exact = True
        self._placed = False
        self.chunks_stored = 0
        self.finish_reason: str | None = None
        self._text, self._eos, self._started = text, eos, started
        # The last token is sampled but never computed, so it may stand one past the limit.
        self._max_length = min(len(prompt) + options.max_new_tokens, limit + 1)
        self._first_token_at: float | None = None
        self._first_logits: NDArray[np.float32] | None = None
        self._logprobs: list[TokenLogprob] = []

    @property
    def uses_cache(self) -> bool:
        return self.options.mode != GenerationMode.BASELINE

    @property
    def generates(self) -> bool:
        return self.options.max_new_tokens > 0

    @property
    def stays_exact(self) -> bool:
        """If it asks to, or if it began its answer exactly and was then preempted."""
        return self.options.exact_only or (self.answering and self.exact)

    @property
    def takes_moved(self) -> bool:
        return self.options.mode == GenerationMode.CHUNK_KV_REUSE and self.generates and not self.stays_exact

    @property
    def cached_tokens(self) -> int:
        return int(np.count_nonzero(_reused(self.origins)))

    @property
    def recomputed_tokens(self) -> int:
        return int(np.count_nonzero(self.origins == Origin.REPAIRED.value))

    @property
    def answering(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def remaining(self) -> int:
        """The most tokens that are still to come."""
        return self._max_length - len(self.tokens)

    @property
    def reusable(self) -> Tokens:
        """The tokens that may come from the cache. The last one has to be computed, for its logits."""
        return self.tokens[: len(self.tokens) - self.generates]

    def note_origins(self, origins: NDArray[np.uint8]) -> None:
        """A request that is placed again finds its own work in the cache, and that is not reuse."""
        if not self.answering:
            reused = np.where(_reused(self.origins), origins, self.origins) if self._placed else origins.copy()
            self.origins, self._placed = reused, True

    def shadow(self, tokens: list[int], options: RequestOptions) -> Request:
        """A request for another model to read the same text with. It gives no answer."""
        return Request(array("i", tokens), options, self._text, self._eos, len(tokens), self._started)

    def accept(self, choice: Choice) -> None:
        token = choice.token
        if not self.answering:
            self._first_token_at, self._first_logits = time.perf_counter(), choice.logits
        if choice.logprob:
            self._logprobs.append(choice.logprob)
        self.tokens.append(token)
        self.sampler.record(token)
        self.channel.put(Piece(token, "" if token in self._eos else self._text.add(token), choice.logprob, self.exact))
        if token in self._eos or self._text.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self._max_length:
            self.finish_reason = "length"

    def result(self) -> GenerationResult:
        self.channel.put(Piece(None, self._text.finish(), None, self.exact))
        output, now = self.tokens[self.prompt_length :].tolist(), time.perf_counter()
        return GenerationResult(
            output_text="".join(piece.text for piece in self.channel.pieces),
            output_token_ids=output,
            generated_tokens=len(output),
            finish_reason=self.finish_reason or "cancelled",
            mode=self.options.mode,
            ttft_ms=1000 * ((self._first_token_at or now) - self._started),
            total_ms=1000 * (now - self._started),
            tokens_per_sec=len(output) / (now - self._started),
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            recomputed_tokens=self.recomputed_tokens,
            kv_reuse_ratio=self.cached_tokens / self.prompt_length,
            exact=self.exact,
            first_token_logits=self._first_logits,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            _origins=self.origins,
        )
