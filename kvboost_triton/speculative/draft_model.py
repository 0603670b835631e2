"""A small model that drafts for a large one. It has a pool and a prefix cache of its own."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.sampling import SampleRequest, sample
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.options import GenerationMode
from kvboost_triton.recurrence import StateUse
from kvboost_triton.reuse.manager import CacheManager
from kvboost_triton.reuse.sequence import ReusePolicy, SequenceState
from kvboost_triton.runtime.request import Request

# A small model's step is bound by its depth as well as by its bytes.
LAYER_COST = {"cpu": 0.35, "mps": 0.35, "cuda": 0.2}
CATCH_UP_ROWS = 512  # the most that it reads of a new prompt between two of the large model's steps


class DraftModel:
    """A `DraftSource` that follows each request with a sequence in its own pool."""

    def __init__(self, runner: Runner, cache: CacheManager, target: ModelSpec) -> None:
        self._runner = runner
        self.cache = cache
        self._vocabulary = target.vocab_size
        self._sequences: dict[Request, SequenceState] = {}
        self._unverified: dict[Request, list[int]] = {}  # drafted tokens whose KV is in the pages, past `computed`
        depth = LAYER_COST[target.device.type] * len(runner.spec.layers) / len(target.layers)
        self.cost = runner.spec.weight_bytes / target.weight_bytes + depth

    def propose(self, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Draft with each request's own settings and noise, so that a token tends to be the one that it will choose."""
        parts = {}
        room = CATCH_UP_ROWS
        for request, count in wanted.items():
            if room and (sequence := self._follow(request, count)):
                positions = sequence.pending()[:room]
                scratch_slots = (
                    [self.cache.snapshots.scratch_slots[sequence.seat.number]]
                    if self.cache.snapshots and sequence.seat
                    else []
                )
                if sequence.seat:
                    positions = positions[: sequence.seat.reach(int(positions[0]), len(positions), len(scratch_slots))]
                parts[request] = sequence.rows(positions, scratch_slots=iter(scratch_slots))
                room -= len(parts[request].tokens)
        drafts: dict[Request, list[int]] = {}
        while parts:
            logits = self._runner.forward(list(parts.values())).logits
            for request, rows in parts.items():
                if request in drafts:
                    self._unverified[request] = [] if self.cache.snapshots else drafts[request][:]
                else:
                    self._sequences[request].advance(rows.positions)
                    self.cache.keep_state(self._sequences[request], rows)
            asking = [request for request, rows in parts.items() if rows.wants_logits]
            # Models of one family pad their vocabularies differently.
            logits = torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)
            draws = [SampleRequest(request.sampler, drafts.setdefault(request, [])) for request in asking]
            earlier = parts
            parts = {}
            for request, token in zip(
                asking, sample(self._runner.pool.ops, logits, draws).clamp(min=0).tolist(), strict=True
            ):
                drafts[request].append(token)
                if len(drafts[request]) < wanted[request]:
                    parts[request] = self._next_row(self._sequences[request], earlier[request], token)
        return drafts

    def _next_row(self, sequence: SequenceState, before: ScheduledSequence, token: int) -> ScheduledSequence:
        """The row of a drafted token. A recurrent state goes back and forth between two slots that are not in use."""
        rows = before._replace(tokens=np.array([token], np.int32), positions=before.positions[-1:] + 1)
        if not (sequence.seat and self.cache.snapshots):
            return rows
        source = before.state.saves[-1][1]
        spare = self.cache.snapshots.scratch_slots[sequence.seat.number]
        return rows._replace(state=StateUse(source, [(0, sequence.seat.slot ^ 1 if source == spare else spare)]))

    def _follow(self, request: Request, ahead: int) -> SequenceState | None:
        """Bring the request's sequence here up to date, with pages for a draft. None if there is no room."""
        spec = self._runner.spec
        pool = self._runner.pool
        followed = request.sequence
        length = len(followed.tokens) + ahead
        sequence = self._sequences.get(request)
        if length > min(spec.context_length, spec.long_above or length, pool.size * pool.page_size):
            self.forget(request)
            return None
        new = np.minimum(followed.tokens[len(sequence.tokens) if sequence else 0 :], spec.vocab_size - 1).tolist()
        if sequence is None:
            mode = GenerationMode.PREFIX_CACHE if followed.uses_cache else GenerationMode.BASELINE
            policy = ReusePolicy(mode, followed.policy.salt, scope=followed.policy.scope)
            sequence = SequenceState(array("i", new), policy, followed.turn_boundaries)
            if not self.cache.admit(sequence, self.cache.look_up(sequence), spare=0):
                return None
            self._sequences[request] = sequence
        else:
            for token in new:
                sequence.append(token)
            for drafted, token in zip(self._unverified.pop(request, ()), new[:-1], strict=False):
                if drafted != token:
                    break
                sequence.advance_by_one()
            if sequence.seat and not len(sequence.pending()):  # after a step that failed. A state cannot go back
                self.forget(request)
                return None
            sequence.rewind()
        return sequence if self.cache.grow(sequence, ahead) else None

    def forget(self, request: Request) -> None:
        self._unverified.pop(request, None)
        if sequence := self._sequences.pop(request, None):
            self.cache.release(sequence, publish=True)
            self.cache.poll()

    def capture_graphs(self) -> None:
        self._runner.capture_graphs()

    def reset(self) -> None:
        self.cache.reset()

    def close(self) -> None:
        self.cache.store.close()
        self._runner.close()
