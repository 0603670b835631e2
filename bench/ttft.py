"""First-token time and decode speed, beside plain transformers and a hand-kept DynamicCache.

Every peer is timed from outside, from the call until the token is on the host. Prompts are token ids.
The engine has its default options. Only the shuffled documents ask for approximate reuse.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from bench import models, plots, ttft_approximate
from bench.timing import Row, interleaved, plain_first_token
from kvboost_triton import device as devices
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.engine import KVBoost

NEW_TOKENS = 16
QUESTION_TOKENS = 20
QUOTED_TOKENS = 8
DECODE_TOKENS = 32
ROOM_FOR_16000 = 6 << 30  # free bytes beside the weights, half of which the pool takes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help=f"a checkpoint, or random weights in one of the shapes {', '.join(models.SHAPES)}"
    )
    parser.add_argument("--cached", type=int, nargs="+", help="cached lengths (default: by device)")
    parser.add_argument("--shuffled", type=int, nargs="+", default=[700, 4000], help="lengths of the shuffled prompts")
    parser.add_argument("--rounds", type=int, help="default: 7, or 3 with --approximate")
    parser.add_argument(
        "--approximate",
        nargs="*",
        choices=ttft_approximate.PARTS,
        help="time approximate reuse on real text instead, in these workloads or in all. It needs real weights",
    )
    parser.add_argument("--tokens", type=int, default=4000, help="of known text, with --approximate (%(default)s)")


class _Stamps(list[float]):
    """Records when each token reaches the caller. It serves as on_token, and as a streamer for transformers."""

    def put(self, token: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        del self[0]  # the prompt's

    def ms_per_token(self) -> float:
        return 1000 * (self[-1] - self[0]) / (len(self) - 1)


class Workloads:
    def __init__(self, model: Any, engine: KVBoost, rounds: int) -> None:
        self.model = model
        self.engine = engine
        self.rounds = rounds
        self.forward = functools.partial(plain_first_token, model)
        self.rng = np.random.default_rng(0)
        self.timed = functools.partial(wall_ms, device=engine.device)

    def tokens(self, count: int) -> list[int]:
        return self.rng.integers(10, self.model.config.vocab_size, count).tolist()

    def ours(self, prompt: list[int], least_cached: int, most_cached: int, **options: Any) -> float:
        results = []
        elapsed = self.timed(lambda: results.append(self.engine.generate(prompt, 1, **options)))
        if not least_cached <= results[0].cached_tokens <= most_cached:
            raise RuntimeError(f"{results[0].cached_tokens} tokens were reused, not {least_cached} to {most_cached}")
        return elapsed

    def compare(self, workload: str, peers: dict[str, Callable[[], float]], rounds: int | None = None) -> Iterator[Row]:
        ms = interleaved(peers, rounds or self.rounds)
        ours = ms.pop("ours")
        for peer, theirs in ms.items():
            yield {"workload": workload, "ours ms": ours, "peer": peer, "peer ms": theirs, "speed-up": theirs / ours}

    def warm(self, length: int) -> Iterator[Row]:
        known = self.tokens(length)
        cache = DynamicCache()
        self.engine.warm(known)
        self.forward(known, cache)

        def by_hand() -> float:
            elapsed = self.timed(lambda: self.forward(self.tokens(NEW_TOKENS), cache))
            cache.crop(-NEW_TOKENS)
            return elapsed

        name = f"first token, {length} cached + {NEW_TOKENS} new"
        ours = {"ours": lambda: self.ours(known + self.tokens(NEW_TOKENS), length, length + 2)}
        plain = {"plain HF": lambda: self.timed(lambda: self.forward(known + self.tokens(NEW_TOKENS)))}
        yield from self.compare(name, ours | plain)
        yield from self.compare(name, ours | {"hand-kept cache": by_hand}, 4 * self.rounds)

    def shuffled(self, length: int) -> Iterator[Row]:
        """Time four cached documents in a new order, between a cached system prompt and a new question.

        With default options such a prompt is a cold one, so this asks for approximate reuse.
        """
        documents = [self.tokens((length - 2 * QUESTION_TOKENS) // 4) for _ in range(4)]
        for document in documents:
            self.engine.warm(document)

        def prompt() -> list[int]:
            body = [token for index in self.rng.permutation(4) for token in documents[index]]
            at = self.rng.integers(len(body) - QUOTED_TOKENS)
            quoted = body[at : at + QUOTED_TOKENS]  # a question shares words with what it is about
            return self.tokens(QUESTION_TOKENS) + body + quoted + self.tokens(QUESTION_TOKENS - QUOTED_TOKENS)

        def ours() -> float:
            shuffled = prompt()  # with a system prompt of its own, or the documents would soon be an exact prefix
            self.engine.warm(shuffled[:QUESTION_TOKENS])
            return self.ours(shuffled, length // 4, length - QUESTION_TOKENS, approximate_reuse=True)

        peers = {"ours": ours, "plain HF": lambda: self.timed(lambda: self.forward(prompt()))}
        name = f"first token, 4 shuffled documents in {length}, approximate reuse"
        yield from self.compare(name, peers, self.rounds * (3 if length < 1000 else 1))

    def cold(self, length: int) -> Iterator[Row]:
        peers = {
            "ours": lambda: self.ours(self.tokens(length), 0, 2),
            "plain HF": lambda: self.timed(lambda: self.forward(self.tokens(length))),
        }
        yield from self.compare(f"first token, {length} cold", peers)

    def decode(self, length: int) -> Iterator[Row]:
        prompt = self.tokens(length)

        def ours() -> float:
            stamps = _Stamps()
            self.engine.generate(prompt, DECODE_TOKENS, on_token=stamps.put)
            return stamps.ms_per_token()

        def plain() -> float:
            stamps = _Stamps()
            ids = torch.tensor([prompt], device=self.model.device)
            mask = torch.ones_like(ids)
            self.model.generate(
                ids, attention_mask=mask, max_new_tokens=DECODE_TOKENS, do_sample=False, streamer=stamps
            )
            return stamps.ms_per_token()

        yield from self.compare(f"decode after {length}, per token", {"ours": ours, "HF generate": plain})

    def batch(self, count: int) -> Iterator[Row]:
        def ms_per_token(requests: int) -> float:
            prompts = [self.tokens(NEW_TOKENS) for _ in range(requests)]
            return self.timed(lambda: self.engine.generate_batch(prompts, 2 * DECODE_TOKENS)) / (
                2 * DECODE_TOKENS * requests
            )

        peers = {"ours": lambda: ms_per_token(count), "one at a time": lambda: ms_per_token(1)}
        yield from self.compare(f"{count} requests at once, per token", peers, min(self.rounds, 3))


def plot(rows: list[Row]) -> Any:
    """Plot the speed-ups. The rows of --approximate name no peer, and those for whole chats have no time."""
    timed = [{"peer": "plain HF", **row} for row in rows if row["speed-up"]]
    return plots.bars(timed, "workload", "peer", {"speed-up": "log"}) if timed else None


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, Iterator[Row]]:
    if arguments.approximate is not None:
        return ttft_approximate.run(arguments, device)
    on_gpu = (devices.capability(device) or 0) >= 80  # an older one runs on PyTorch, as a CPU does
    name = arguments.model or models.default(device)
    model, tokenizer = models.load(name, device)
    model.generation_config.eos_token_id = None  # every peer generates the same number of tokens
    roomy = on_gpu and devices.free_bytes(device) > ROOM_FOR_16000
    lengths = arguments.cached or [1350, 4000, 16000][: 3 if roomy else 2]
    engine = models.engine(model, tokenizer)

    def rows() -> Iterator[Row]:
        with engine:
            workloads = Workloads(model, engine, arguments.rounds or 7)
            for length in lengths:
                yield from workloads.warm(length)
            for length in lengths if on_gpu else lengths[:1]:
                yield from workloads.cold(length + NEW_TOKENS)
            for length in arguments.shuffled:
                yield from workloads.shuffled(length)
            yield from workloads.decode(lengths[0])
            yield from workloads.batch(8)

    return f"{models.describe(name, model)}, backend {engine.backend}", rows()
