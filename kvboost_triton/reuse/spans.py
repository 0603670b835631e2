"""Decides which cached spans a sequence takes from other positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import common_length
from kvboost_triton.cache.windows import MIN_SPAN, Span, WindowIndex
from kvboost_triton.options import EngineOptions, RecomputeStrategy
from kvboost_triton.reuse.repair import LEAD, QUESTION
from kvboost_triton.reuse.revisits import History, Revisits
from kvboost_triton.reuse.sequence import SequenceState

CROWD = 4  # text that so many waiting requests begin with too costs less to compute once than to repair for each


class SpanFinder:
    def __init__(
        self, options: EngineOptions, windows: WindowIndex, ends_clause: Callable[[int], bool], free_rows: int
    ) -> None:
        self._free_rows = free_rows  # where layers are streamed, any pass costs as much as so many tokens do
        self._options, self._windows, self._ends_clause = options, windows, ends_clause
        self.revisits = Revisits()

    def find(
        self, sequence: SequenceState, root: bytes, cached: int, waiting: Iterable[SequenceState]
    ) -> tuple[list[Span], History]:
        """The spans to move after a prefix of `cached` tokens, and what is known of earlier visits to the text."""
        if not sequence.takes_moved or len(sequence.tokens) - cached <= MIN_SPAN:
            return [], History()
        tokens, kind = sequence.reusable, (sequence.policy.salt, sequence.policy.adapter)
        alike = [other for other in waiting if other.uses_cache and (other.policy.salt, other.policy.adapter) == kind]
        shared = sorted((common_length(tokens, other.tokens) for other in alike), reverse=True)
        history = self.revisits.history(root, tokens, cached)
        start = max(history.exact_until(cached), self._options.sink_tokens, *shared[CROWD - 1 : CROWD])
        spans = [self._retreat(span, tokens) for span in self._windows.find(root, tokens, start)]
        spans = [span for span in spans if span.stop - span.start >= MIN_SPAN]
        if spans and self._free_rows and not self._pays(spans, cached, len(sequence.tokens)):
            return [], history
        return spans, history

    def _pays(self, spans: list[Span], cached: int, length: int) -> bool:
        """Whether repair, with the passes that it adds, costs less than computing everything exactly."""
        strategy, free, lead = self._options.recompute_strategy, self._free_rows, spans[0].start - cached
        saved, cost = float(sum(span.stop - span.start for span in spans)), 0.0
        if strategy in (RecomputeStrategy.QUERY, RecomputeStrategy.CACHEBLEND):
            saved *= 1 - self._options.recompute_ratio
            if lead > LEAD:
                saved, cost = saved + lead, max(free, lead)
            if strategy == RecomputeStrategy.QUERY and length - spans[-1].stop >= QUESTION:
                cost += 0.75 * free  # the probe goes through three quarters of the layers
        return cost + max(free, length - cached - saved) < max(free, length - cached)

    def _retreat(self, span: Span, tokens: Tokens) -> Span:
        """Draw each edge back to just after a clause's end, if there is one within `chunk_boundary_window`."""
        if not (reach := min(self._options.chunk_boundary_window, span.stop - span.start - 1)):
            return span
        start, stop = (
            next((at for at in edges if at and self._ends_clause(tokens[at - 1])), edges[0])
            for edges in (range(span.start, span.start + reach + 1), range(span.stop, span.stop - reach - 1, -1))
        )
        return span._replace(start=start, stop=stop)
