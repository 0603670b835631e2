"""Measures what KV quantisation costs in KL and saves in bytes, and how fast the host, disk and remote tiers are."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import random
import statistics
import subprocess
import sys
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench import cases, models, reader
from bench.cache_server import PROGRAM, cache_server
from bench.inside import Inside
from bench.timing import Row, interleaved
from kvboost_triton.backend.timing import wall_ms
from kvboost_triton.cache.chunk import Provenance, prefix_hash
from kvboost_triton.cli import scenarios
from kvboost_triton.engine import KVBoost
from kvboost_triton.loading.identity import identify
from kvboost_triton.storage import chunkfile

SCORED = 24  # the last tokens of each text
TOKENS = 1024
CHUNK_TOKENS = 128
CHUNKS_PER_TEXT = 20  # in the folder that is opened
REMOTE_TOKENS = 1350


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a checkpoint, or one of the shapes (default: a shape, by device)")
    parser.add_argument("--files", type=int, default=10_000, help="in the folder that is opened (%(default)s)")
    parser.add_argument("--rounds", type=int, default=5)


def texts() -> dict[str, list[str]]:
    prose = [" ".join(notes) for notes in (scenarios.NOTES[:2], scenarios.NOTES[2:], scenarios.NOTES[::-1])]
    return {
        "prose and code": [*prose, *cases.edited_code(random.Random(0)).documents],
        # A few clauses in random order, so the next token hangs on fine differences between near-equal keys.
        "repetitive": [" ".join(cases.single_fact(random.Random(seed), sentences=6).documents) for seed in (0, 1)],
    }


def _last_log_probabilities(engine: KVBoost, tokens: list[int]) -> Tensor:
    """Return the next-token distributions at a text's last SCORED tokens. All before them must be cached."""
    cached = len(tokens) - SCORED
    with Inside(engine).frozen_cache():
        result, logits = reader.generate(engine, tokens[: cached + 1], SCORED, tokens[cached + 1 :], ignore_eos=True)
    if result.cached_tokens != cached:
        raise RuntimeError("the text was not found in the cache")
    return logits.cpu().double().log_softmax(-1)


def quantisation_kl(model: Any, tokenizer: Any, bits: int, samples: list[str]) -> Tensor:
    """Return the KL of each next-token distribution at a text's end, with all before that quantised."""
    found = []
    with KVBoost(model, tokenizer, kv_cache_bits=bits) as engine:
        for text in samples:
            tokens = tokenizer.encode(text)
            engine.reset_cache()
            engine.warm(tokens[:-SCORED])
            expected = _last_log_probabilities(engine, tokens)
            Inside(engine).demote()
            got = _last_log_probabilities(engine, tokens)
            found.append((expected.exp() * (expected - got)).sum(-1))
    return torch.cat(found)


def _loading(model: Any, tokenizer: Any, bits: int, rounds: int) -> Iterator[tuple[str, float]]:
    """Yield the compression and the load times. They time `warm`, which loads a cached text and computes nothing."""
    text = np.random.default_rng(0).integers(10, model.config.vocab_size, TOKENS).tolist()
    with tempfile.TemporaryDirectory() as folder:
        options = {"kv_cache_bits": bits, "num_blocks": 4 * TOKENS // 16}
        on_disk = {**options, "disk_cache_dir": folder, "max_cache_bytes": 0}  # unmerged, or it would copy the weights
        with models.engine(model, tokenizer, **options) as host, KVBoost(model, tokenizer, **on_disk) as disk:

            def load(engine: KVBoost) -> float:
                Inside(engine).demote()
                before = engine.cache_stats()["computed_tokens"]
                elapsed = wall_ms(lambda: engine.warm(text), engine.device)
                if engine.cache_stats()["computed_tokens"] > before:
                    raise RuntimeError("the text was computed, not loaded")
                return elapsed

            for engine in host, disk:
                Inside(engine).wait_for_storage()
                engine.warm(text)
                engine.flush()
            peers = {"host": lambda: load(host), "disk": lambda: load(disk)}
            peers["computed"] = lambda: wall_ms(lambda: host.generate(text, 0, "baseline"), host.device)
            ms = interleaved(peers, rounds)
            Inside(host).demote()
            fp16 = TOKENS * 2 * Inside(host).kv[:, :, 0, 0].numel()
            yield "times smaller than fp16", fp16 / host.cache_stats()["host_bytes"]
    for name, value in ms.items():
        yield f"ms a chunk, {name}", value * CHUNK_TOKENS / TOKENS


def opening_seconds(files: int, rounds: int, device: torch.device) -> float:
    """Time the start of an engine on a folder. The model is tiny, and the files hold no KV since none is read."""
    config = models.config_of("SmolLM2-135M", num_hidden_layers=1, vocab_size=300)
    model = models.AutoModelForCausalLM.from_config(config).to(device)
    rng = np.random.default_rng(0)
    start = functools.partial(KVBoost, model, models.byte_tokenizer(), num_blocks=16)
    with start() as engine:
        identity = identify(Inside(engine).runner, CHUNK_TOKENS)
        root = Inside(engine).cache.namespace(None, False).root
    with tempfile.TemporaryDirectory() as folder:
        name = root
        for number in range(files):
            parent = name if number % CHUNKS_PER_TEXT else root
            tokens = array("i", rng.integers(300, size=CHUNK_TOKENS).tolist())
            position = number % CHUNKS_PER_TEXT * CHUNK_TOKENS
            header = chunkfile.Header(identity, root, parent, position, Provenance.EXACT, CHUNK_TOKENS, tokens)
            name = prefix_hash(parent, tokens)
            path = Path(folder, f"{identity.hex()[:16]}-{name.hex()}.safetensors")
            path.write_bytes(chunkfile.encode(header, np.zeros(1, np.uint8)))

        def open_once() -> float:
            engines = []
            elapsed = wall_ms(lambda: engines.append(start(disk_cache_dir=folder)), device)
            with engines[0] as engine:
                if engine.cache_stats()["disk_chunks"] != files:
                    raise RuntimeError("not every file was opened")
            return elapsed / 1000

        return statistics.median(open_once() for _ in range(rounds))


def _remote_prompt() -> list[int]:
    return np.random.default_rng(0).integers(256, size=REMOTE_TOKENS).tolist()


def _remote_first_token(name: str, model: Any, tokenizer: Any, rounds: int) -> dict[str, float]:
    """Return the ms to a first token from a shared server that another process has filled, and without it."""
    prompt = _remote_prompt()
    with cache_server() as (_, port):
        url = f"redis://127.0.0.1:{port}"
        subprocess.check_call([sys.executable, "-m", __name__, name, str(model.device), url])
        with models.engine(model, tokenizer, remote_cache_url=url) as engine:
            Inside(engine).wait_for_storage()

            def fetched() -> float:
                engine.reset_cache()
                result = engine.generate(prompt, 1)
                if result.cached_tokens != len(prompt) - 1:
                    raise RuntimeError(f"only {result.cached_tokens} tokens came from the server")
                return result.ttft_ms

            def computed() -> float:
                return engine.generate(prompt, 1, "baseline").ttft_ms

            return interleaved({"from a server on loopback": fetched, "computed": computed}, rounds)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    name = arguments.model or models.default(device)
    model, tokenizer = models.load(name, device)
    rows: list[Row] = []
    for bits in 16, 8, 4:
        figures = list(_loading(model, tokenizer, bits, arguments.rounds))
        for kind, samples in texts().items() if bits < 16 and name not in models.SHAPES else ():
            kl = quantisation_kl(model, tokenizer, bits, samples)
            figures += [(f"mean KL of {len(kl)}, {kind}", float(kl.mean())), (f"worst KL, {kind}", float(kl.max()))]
        rows += [{"bits": bits, "measure": measure, "value": value} for measure, value in figures]
    opening = opening_seconds(arguments.files, arguments.rounds, device)
    rows.append({"bits": None, "measure": f"seconds to open {arguments.files} files", "value": opening})
    if PROGRAM and importlib.util.find_spec("redis"):
        for source, ms in _remote_first_token(name, model, tokenizer, arguments.rounds).items():
            rows.append({"bits": 16, "measure": f"ms to a first token after {REMOTE_TOKENS}, {source}", "value": ms})
    else:
        rows.append(
            {"bits": 16, "measure": "a shared server", "value": "skipped: it needs redis-py and a Redis server"}
        )
    return f"{name}, {TOKENS} tokens, files in the page cache", rows


if __name__ == "__main__":  # the other replica, which fills the shared server
    model_name, device_name, server_url = sys.argv[1:]
    with KVBoost(*models.load(model_name, torch.device(device_name)), remote_cache_url=server_url) as writer:
        writer.warm(_remote_prompt())
