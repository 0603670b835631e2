"""Measures a server's throughput and memory under many clients, and what HTTP adds to a first token.

The default model is tiny, with random weights, so that the server's own work is what is measured.
The pool is small, some clients hang up, and exact and approximate requests share the cache.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import http.client
import json
import random
import tempfile
import time
import urllib.request
from typing import Any, NamedTuple

import openai
import psutil
import torch
from transformers import AutoModelForCausalLM

from bench import models
from bench.serving import Server, serving
from bench.timing import Row, interleaved
from kvboost_triton import KVBoost
from kvboost_triton.cli.scenarios import SCENARIOS

HANGING_UP = 0.1


class ClientRequest(NamedTuple):
    settings: dict[str, Any]
    chat: bool
    exact_only: bool
    stream: bool
    hangs_up: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a checkpoint")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--num-blocks", type=int, default=256)


def _save_tiny_model(folder: str) -> str:
    tokenizer = models.word_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    config = models.config_of("SmolLM2-135M", **sizes, num_attention_heads=4, num_key_value_heads=2)
    config.update({"vocab_size": len(tokenizer), "initializer_range": 0.2, "eos_token_id": None})
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _jobs(count: int) -> list[ClientRequest]:
    rng = random.Random(0)
    prompts = [chat for make in SCENARIOS.values() for chat in make().prompts]
    jobs = []
    for number in range(count):
        *history, last = rng.choice(prompts)
        messages = [*history, {**last, "content": f"{last['content']} ({rng.randrange(8)})"}]
        chat = rng.random() < 0.7
        hangs_up = number % round(1 / HANGING_UP) == 0
        prompt = {"messages": messages} if chat else {"prompt": "\n".join(message["content"] for message in messages)}
        sampling = {"temperature": rng.choice([0, 0.8]), "seed": number}
        settings = {"model": "model", **prompt, **sampling, "max_tokens": 3000 if hangs_up else rng.randint(1, 32)}
        jobs.append(ClientRequest(settings, chat, rng.random() < 0.6, rng.random() < 0.5, hangs_up))
    return jobs


async def _ask(client: openai.AsyncOpenAI, job: ClientRequest) -> None:
    route: Any = client.chat.completions if job.chat else client.completions
    answer = await route.create(**job.settings, stream=job.stream, extra_body={"exact_only": job.exact_only})
    if job.stream:
        async with answer as chunks:
            async for _ in chunks:
                pass


def _stats(server: Server) -> dict[str, float]:
    with urllib.request.urlopen(f"{server.url}/v1/stats") as response:
        return json.load(response)


async def _load(server: Server, jobs: list[ClientRequest], clients: int) -> dict[str, float]:
    answered: list[ClientRequest] = []
    memory: list[float] = []
    remaining = iter(jobs)
    process = psutil.Process(server.process.pid)
    rng = random.Random(0)
    started = time.perf_counter()

    async def work(client: openai.AsyncOpenAI) -> None:
        for job in remaining:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.uniform(0.01, 1.5) if job.hangs_up else None):
                    await _ask(client, job)
                    answered.append(job)
            memory.append(process.memory_info().rss / 1e6)

    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        await asyncio.gather(*(work(client) for _ in range(clients)))
        seconds = time.perf_counter() - started
    stats = _stats(server)
    return {
        "requests": len(jobs),
        "of which hung up": len(jobs) - len(answered),
        "requests a second": len(jobs) / seconds,
        "share of prompt tokens reused": stats["cached_tokens"] / stats["prompt_tokens"],
        "evictions": stats["evictions"],
        "preemptions": stats["preemptions"],
        **{f"MB after {n} quarters of the requests": memory[n * len(memory) // 4 - 1] for n in range(1, 5)},
    }


def _overhead(server: Server, engine: KVBoost) -> dict[str, float]:
    messages = SCENARIOS["system-prompt"]().prompts[0]
    body = json.dumps({"messages": messages, "max_tokens": 1, "temperature": 0, "stream": True})
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))

    def over_http() -> float:
        started = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json"})
        response = connection.getresponse()
        for _ in range(3):  # the role, an empty line, and the token
            response.readline()
        elapsed = time.perf_counter() - started
        response.read()
        return 1000 * elapsed

    def direct() -> float:
        started = time.perf_counter()
        engine.generate(messages, 1)
        return 1000 * (time.perf_counter() - started)

    with contextlib.closing(connection):
        ms = interleaved({"first token over HTTP, ms": over_http, "first token in the library, ms": direct}, 100)
    return {**ms, "added by HTTP, ms": ms["first token over HTTP, ms"] - ms["first token in the library, ms"]}


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, list[Row]]:
    with tempfile.TemporaryDirectory() as folder:
        name = arguments.model or _save_tiny_model(folder)
        flags = "--model", name, "--model-name", "model", "--device", device, "--dtype", "float32"
        cache_flags = "--num-blocks", arguments.num_blocks, "--max-cache-bytes", 4e6, "--approximate-reuse"
        with serving(*flags, *cache_flags) as server:
            figures = asyncio.run(_load(server, _jobs(arguments.requests), arguments.clients))
            with KVBoost.from_pretrained(name, device=device, dtype="float32", approximate_reuse=True) as engine:
                figures |= _overhead(server, engine)
    title = f"{arguments.model or 'A tiny model'}, {arguments.clients} clients, {arguments.num_blocks} pages"
    return f"{title}, --approximate-reuse", [{"measure": measure, "value": value} for measure, value in figures.items()]
