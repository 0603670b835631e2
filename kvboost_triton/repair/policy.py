"""Decides which cached spans a prompt takes from other positions, and which selector repairs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.keys import KeyScope
from kvboost_triton.cache.span_index import MIN_SPAN, Span, SpanIndex
from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.options import EngineOptions, RecomputeStrategy
from kvboost_triton.repair import selection
from kvboost_triton.repair.history import Revisits, SeenPrompts
from kvboost_triton.repair.lexicon import Lexicon, NewText, read_new_text
from kvboost_triton.repair.selection import DriftSelector, FixedShareSelector
from kvboost_triton.repair.state import NO_REPAIR, RepairState, Selector

MIN_SHARERS = 4  # a prefix that so many waiting requests share is cheaper to compute once than to repair for each
MAX_RISKED_SHARE = 0.2  # with no question last, the most tokens that a first pass may waste for each moved token
ATTENTION_PROBE_DEPTH = 0.75  # the share of the layers that an attention probe goes through


class RepairPolicy:
    """Starts the repair of each prompt that may use approximate reuse. An engine has one."""

    def __init__(self, spec: ModelSpec, options: EngineOptions, index: SpanIndex, lexicon: Lexicon) -> None:
        self._options = options
        self._index = index
        self._lexicon = lexicon
        self._layers = selection.probed_layers(spec)
        self._min_pass_tokens = spec.free_tokens  # with streamed layers, any pass takes as long as so many tokens do
        self._revisits = Revisits()
        self._seen = SeenPrompts()

    def plan(
        self,
        root: bytes,
        tokens: Tokens,
        keys: Tokens,
        scope: KeyScope,
        cached: int,
        shared_lengths: Iterable[int],
        is_available: Callable[[Span], bool],
    ) -> RepairState:
        """Find the spans to move after an exact prefix of `cached` tokens, and return their repair.

        `keys` are the cache keys of the tokens that may be reused. `shared_lengths` says how long a prefix the prompt
        shares with each waiting request.
        """
        length = len(tokens)
        if length - cached <= MIN_SPAN:
            return NO_REPAIR
        reusable = tokens[: len(keys)]
        history = self._revisits.history(root, reusable, scope, cached)
        widely_shared = sorted(shared_lengths, reverse=True)[MIN_SHARERS - 1 : MIN_SHARERS]
        start = max(history.exact_until(cached), self._options.sink_tokens, *widely_shared)
        found = [self._trim_to_clauses(span, reusable) for span in self._index.find(root, keys, start, scope)]
        spans: Sequence[Span] = [span for span in found if span.stop - span.start >= MIN_SPAN and is_available(span)]

        new_text = None
        if spans and self._options.recompute_strategy == RecomputeStrategy.AUTO:
            spans, new_text = self._worth_moving(spans, tokens, root + scope.digest, cached)
        if not spans or (self._min_pass_tokens and not self._saves_time(spans, cached, length)):
            return NO_REPAIR

        selector: Selector
        if new_text and self._options.measures_drift:
            selector = DriftSelector(spans, new_text, self._options, self._layers)
        else:
            selector = FixedShareSelector(spans, length, self._options, self._layers)
        return RepairState(spans, cached, length, selector, history)

    def record_prompt(self, root: bytes, prompt: Tokens, scope: KeyScope) -> None:
        """Remember a prompt that has been answered, to recognise its next turn and its ending."""
        self._seen.record(root + scope.digest, prompt)

    def record_repair(self, root: bytes, tokens: Tokens, scope: KeyScope, repair: RepairState) -> None:
        """Remember a finished sequence that has kept moved KV, so that its text becomes exact if it comes back."""
        if repair.keeps_moved_tokens:
            self._revisits.record(root, tokens, scope, repair.history, repair.found_no_drift)

    def clear(self) -> None:
        self._revisits.clear()
        self._seen.clear()

    def _worth_moving(
        self, spans: Sequence[Span], tokens: Tokens, owner: bytes, cached: int
    ) -> tuple[Sequence[Span], NewText | None]:
        """Drop the spans that would save little, or all of them if repair could not make the answer right.

        KV computed after a span is approximate too, so it cannot serve as the prefix of a chat's next turn. So a chat
        that has begun to grow takes no spans, and in any prompt they must be most of what follows the first one.
        """
        spans = _mostly_moved(spans, len(tokens))
        if not spans or self._seen.is_next_turn(owner, tokens):
            return (), None
        new_text = read_new_text(tokens, cached, spans, self._seen.known_ending(owner, tokens), self._lexicon)
        if not new_text.ends_in_question:
            moved = _num_tokens(spans)
            risked = len(tokens) - spans[0].start - moved + len(new_text.echoes)
            if new_text.is_rearranged or not self._options.measures_drift or risked > MAX_RISKED_SHARE * moved:
                return (), None
        return spans, new_text

    def _saves_time(self, spans: Sequence[Span], cached: int, length: int) -> bool:
        """Return whether repair, with the passes that it adds, is faster than an exact prefill of streamed layers."""
        options = self._options
        min_pass = self._min_pass_tokens
        uncached = length - cached
        saved = float(_num_tokens(spans))
        extra_cost = 0.0  # in tokens
        if selection.ranks_tokens(options):
            saved *= 1 - options.repair_ratio
        if options.measures_drift:
            extra_cost = min_pass
        elif selection.ranks_tokens(options):
            lead = spans[0].start - cached
            if lead > selection.MAX_LEAD_TOKENS:
                saved += lead
                extra_cost = max(min_pass, lead)
            if selection.ranks_by_attention(options, spans, length):
                extra_cost += ATTENTION_PROBE_DEPTH * min_pass
        return extra_cost + max(min_pass, uncached - saved) < max(min_pass, uncached)

    def _trim_to_clauses(self, span: Span, tokens: Tokens) -> Span:
        """Move each edge inwards to just after a clause's end, if there is one within `chunk_boundary_window`."""
        window = min(self._options.chunk_boundary_window, span.stop - span.start - 1)
        if not window:
            return span

        def first_boundary(positions: range) -> int:
            boundaries = (at for at in positions if at and self._lexicon.ends_clause(tokens[at - 1]))
            return next(boundaries, positions[0])

        return span._replace(
            start=first_boundary(range(span.start, span.start + window + 1)),
            stop=first_boundary(range(span.stop, span.stop - window - 1, -1)),
        )


def _num_tokens(spans: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def _mostly_moved(spans: Sequence[Span], length: int) -> Sequence[Span]:
    """Drop leading spans until the others make up half or more of the prompt from the first of them on."""
    moved = _num_tokens(spans)
    for index, span in enumerate(spans):
        if 2 * moved >= length - span.start:
            return spans[index:]
        moved -= span.stop - span.start
    return ()
