"""A small model that drafts for a large one. It has a pool and a prefix cache of its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from kvboost_triton.kv.spec import ModelSpec
from kvboost_triton.model.runner import Runner
from kvboost_triton.model.sampling import Draw, sample
from kvboost_triton.options import EngineOptions, GenerationMode, RequestOptions
from kvboost_triton.reuse.manager import Memory
from kvboost_triton.runtime.request import Placement, Request

# A small model's step is bound by its depth as well as by its bytes.
LAYER_COST = {"cpu": 0.35, "mps": 0.35, "cuda": 0.2}
CATCH_UP_ROWS = 512  # the most that it reads of a new prompt between two of the large model's steps


class DraftModel:
    """It is loaded first, so that a model which has to be streamed is fitted to what it leaves."""

    def __init__(self, model: Runner, options: EngineOptions, target: ModelSpec) -> None:
        self.model, self._memory = model, Memory(model, options, lambda token: False)
        self._shadows: dict[Request, tuple[Request, Placement]] = {}
        self._unverified: dict[Request, list[int]] = {}  # drafted tokens whose KV is in the pages, past `computed`
        self._vocabulary = target.vocab_size
        depth = LAYER_COST[target.device.type] * len(model.spec.layers) / len(target.layers)
        self.cost = model.spec.weight_bytes / target.weight_bytes + depth

    def propose(self, wanted: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Each token is chosen with the request's own settings and noise, and so tends to be the one it will choose."""
        parts, room = {}, CATCH_UP_ROWS
        for request, count in wanted.items():
            if room and (found := self._follow(request, count)):
                shadow, place = found
                parts[request] = place.rows(shadow, place.pending(shadow)[:room])
                room -= len(parts[request].tokens)
        drafts: dict[Request, list[int]] = {}
        while parts:
            logits = self.model.forward(list(parts.values())).logits
            for request, rows in parts.items():
                if request in drafts:
                    self._unverified[request] = drafts[request][:]
                else:
                    self._shadows[request][1].advance(rows.positions)
            asking = [request for request, rows in parts.items() if rows.wants_logits]
            # Models of one family pad their vocabularies differently.
            logits = torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)
            draws = [Draw(request.sampler, drafts.setdefault(request, [])) for request in asking]
            parts = {}
            for request, token in zip(asking, sample(logits, draws).tolist(), strict=True):
                drafts[request].append(token)
                if len(drafts[request]) < wanted[request]:
                    shadow, place = self._shadows[request]
                    rows = place.rows_ahead(shadow, drafts[request])
                    parts[request] = rows._replace(
                        tokens=rows.tokens[-1:], positions=rows.positions[-1:], wants_logits=1
                    )
        return drafts

    def _follow(self, request: Request, ahead: int) -> tuple[Request, Placement] | None:
        """Bring the request's shadow up to date, with pages for a draft. None if there is no room."""
        model, memory, length = self.model, self._memory, len(request.tokens) + ahead
        if length > min(
            model.spec.context_length, model.spec.long_above or length, memory.pool.size * model.pool.page_size
        ):
            self.forget(request)
            return None
        known = len(self._shadows[request][0].tokens) if request in self._shadows else 0
        new = np.minimum(request.tokens[known:], model.spec.vocab_size - 1).tolist()
        if not known:
            mode = GenerationMode.PREFIX_CACHE if request.uses_cache else GenerationMode.BASELINE
            shadow = request.shadow(new, RequestOptions(mode=mode, cache_salt=request.options.cache_salt))
            place, prefix = memory.look_up(shadow)
            if not memory.place(shadow, place, prefix, spare=0):
                return None
            self._shadows[request] = shadow, place
        else:
            shadow, place = self._shadows[request]
            shadow.tokens.extend(new)
            for drafted, token in zip(self._unverified.pop(request, ()), new[:-1], strict=False):
                if drafted != token:
                    break
                place.computed += 1
            place.computed = min(place.computed, len(shadow.tokens) - 1)  # after a step that failed
        return (shadow, place) if memory.grow(shadow, place, ahead) else None

    def forget(self, request: Request) -> None:
        self._unverified.pop(request, None)
        if found := self._shadows.pop(request, None):
            self._memory.release(*found, publish=True)
            self._memory.store.trim()

    def reset(self) -> None:
        self._memory.reset()

    def close(self) -> None:
        self._memory.store.close()
        self.model.close()
