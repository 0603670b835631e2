"""Decides which cached spans a sequence takes from other positions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.span_index import MIN_SPAN, Span, SpanIndex
from kvboost_triton.options import EngineOptions, RecomputeStrategy
from kvboost_triton.repair import new_text
from kvboost_triton.repair.fixed_ratio import LEAD
from kvboost_triton.repair.history import Revisits
from kvboost_triton.repair.lexicon import Lexicon
from kvboost_triton.repair.new_text import QUESTION
from kvboost_triton.repair.seen_prompts import SeenPrompts
from kvboost_triton.reuse.sequence import MovedSpans, SequenceState

CROWD = 4  # text that so many waiting requests begin with too costs less to compute once than to repair for each
UNASKED_SHARE = 0.2  # with no question last, the most rows that a first pass may risk for each moved token


def _mostly_moved(spans: Sequence[Span], length: int) -> Sequence[Span]:
    """The spans from the earliest one on after whose start half or more of the prompt is moved."""
    moved = sum(span.stop - span.start for span in spans)
    for index, span in enumerate(spans):
        if 2 * moved >= length - span.start:
            return spans[index:]
        moved -= span.stop - span.start
    return ()


class SpanFinder:
    def __init__(self, options: EngineOptions, windows: SpanIndex, lexicon: Lexicon, free_rows: int) -> None:
        self._free_rows = free_rows  # where layers are streamed, any pass costs as much as so many tokens do
        self._options = options
        self._windows = windows
        self._lexicon = lexicon
        self.revisits = Revisits()
        self.seen = SeenPrompts()

    def find(
        self,
        sequence: SequenceState,
        root: bytes,
        cached: int,
        waiting: Iterable[SequenceState],
        can_come: Callable[[Span], bool],
    ) -> MovedSpans:
        """The spans to move after a prefix of `cached` tokens."""
        if not sequence.takes_moved or len(sequence.tokens) - cached <= MIN_SPAN:
            return MovedSpans()
        keys = sequence.reusable
        tokens = sequence.tokens[: len(keys)]
        scope = sequence.policy.scope
        kind = sequence.policy.salt, sequence.policy.adapter
        alike = [other for other in waiting if other.uses_cache and (other.policy.salt, other.policy.adapter) == kind]
        shared = sorted(map(sequence.shared_length, alike), reverse=True)
        history = self.revisits.history(root, tokens, scope, cached)
        start = max(history.exact_until(cached), self._options.sink_tokens, *shared[CROWD - 1 : CROWD])
        spans = [self._retreat(span, tokens) for span in self._windows.find(root, keys, start, scope)]
        moves = MovedSpans([span for span in spans if span.stop - span.start >= MIN_SPAN and can_come(span)], history)
        if moves.spans and self._options.recompute_strategy == RecomputeStrategy.AUTO:
            moves = self._worth_moving(moves, sequence.tokens, root + scope.digest, cached)
        if moves.spans and self._free_rows and not self._pays(moves.spans, cached, len(sequence.tokens)):
            return moves._replace(spans=())
        return moves

    def _worth_moving(self, moves: MovedSpans, tokens: Tokens, owner: bytes, cached: int) -> MovedSpans:
        """Leave out the spans that would save little, and all of them where repair could not make the answer right.

        All that follows a span is inexact, and a chat computes it again at its next turn. So one that has begun to
        grow takes none, and in any prompt the spans have to be most of what follows the first.
        """
        spans = _mostly_moved(moves.spans, len(tokens))
        no_moves = moves._replace(spans=())
        if not spans or self.seen.is_next_turn(owner, tokens):
            return no_moves
        found = new_text.read(tokens, cached, spans, self.seen.known_ending(owner, tokens), self._lexicon)
        if not found.asks_last:
            moved = sum(span.stop - span.start for span in spans)
            at_risk = len(tokens) - spans[0].start - moved + len(found.echoes)
            if found.rearranged or not self._options.measures_drift or at_risk > UNASKED_SHARE * moved:
                return no_moves
        return moves._replace(spans=spans, news=found)

    def _pays(self, spans: Sequence[Span], cached: int, length: int) -> bool:
        """Whether repair, with the passes that it adds, costs less than computing everything exactly."""
        strategy = self._options.recompute_strategy
        free = self._free_rows
        lead = spans[0].start - cached
        saved = float(sum(span.stop - span.start for span in spans))
        cost = 0.0
        if strategy not in (RecomputeStrategy.SELECTIVE, RecomputeStrategy.NONE):
            saved *= 1 - self._options.repair_ratio
            if self._options.measures_drift:
                return free + max(free, length - cached - saved) < length - cached
            if lead > LEAD:
                saved = saved + lead
                cost = max(free, lead)
            if strategy != RecomputeStrategy.CACHEBLEND and length - spans[-1].stop >= QUESTION:
                cost += 0.75 * free  # the probe goes through three quarters of the layers
        return cost + max(free, length - cached - saved) < max(free, length - cached)

    def _retreat(self, span: Span, tokens: Tokens) -> Span:
        """Draw each edge back to just after a clause's end, if there is one within `chunk_boundary_window`."""
        if not (reach := min(self._options.chunk_boundary_window, span.stop - span.start - 1)):
            return span
        start, stop = (
            next((at for at in edges if at and self._lexicon.ends_clause(tokens[at - 1])), edges[0])
            for edges in (range(span.start, span.start + reach + 1), range(span.stop, span.stop - reach - 1, -1))
        )
        return span._replace(start=start, stop=stop)
