"""The engines that the workloads run on. Each takes a text, answers greedily, and says when each token came."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.util
import json
import tempfile
import threading
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from bench import llama_cpp, models
from bench.inside import Inside

OnToken = Callable[[int], object]


class Peer:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer

    def generate(self, text: str, count: int, on_token: OnToken) -> None:
        raise NotImplementedError

    def computed(self) -> int:
        """Return the number of tokens that have gone through the model since the last reset."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget all text."""

    def warm(self, text: str) -> None:
        """Read a document ahead of time, if the peer can use a text at another position."""

    def unused_bytes(self) -> int:
        """Return the bytes of GPU memory that the peer has set aside for KV and not filled."""
        return 0

    def close(self) -> None: ...


class Ours(Peer):
    """This engine with default options, so that it reuses only prefixes."""

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        self.engine = models.engine(model, tokenizer, **options)

    def generate(self, text: str, count: int, on_token: OnToken) -> None:
        self.engine.generate(text, count, on_token=on_token)

    def computed(self) -> int:
        stats = self.engine.cache_stats()
        return int(stats["computed_tokens"] + stats["probed_tokens"])

    def reset(self) -> None:
        self.engine.reset_cache()

    def unused_bytes(self) -> int:
        pages = int(self.engine.paged_stats()["free_blocks"]) if self.engine.device.type == "cuda" else 0
        return pages * Inside(self.engine).pool.page_bytes

    def close(self) -> None:
        self.engine.close()


class OursApproximate(Ours):
    """This engine with `approximate_reuse=True`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer, approximate_reuse=True)

    def warm(self, text: str) -> None:
        self.engine.warm(text)


class _TokenRelay:
    def __init__(self, on_token: OnToken) -> None:
        self._on_token = on_token
        self._past_the_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_the_prompt:
            self._on_token(int(tokens))
        self._past_the_prompt = True

    def end(self) -> None: ...


class Plain(Peer):
    """transformers' generate(), for one request at a time. Tokens are counted where they enter the model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._lock = threading.Lock()
        self._tokens = 0
        self._hook = model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, module: Any, args: tuple[torch.Tensor]) -> None:
        self._tokens += args[0].numel()

    def generate(self, text: str, count: int, on_token: OnToken) -> None:
        with self._lock, torch.inference_mode():
            self._generate(text, count, on_token)

    def _generate(self, text: str, count: int, on_token: OnToken) -> None:
        self._continue(self.tokenizer.encode(text), count, on_token, DynamicCache())

    def _continue(self, prompt: list[int], count: int, on_token: OnToken, cache: DynamicCache) -> list[int]:
        ids = torch.tensor([prompt], device=self.model.device)
        settings = {"max_new_tokens": count, "do_sample": False, "streamer": _TokenRelay(on_token)}
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **settings)[
            0
        ].tolist()

    def computed(self) -> int:
        return self._tokens

    def reset(self) -> None:
        self._tokens = 0

    def close(self) -> None:
        self._hook.remove()


class HandKept(Plain):
    """What a careful user writes: a DynamicCache for each kind of prompt, cropped to what the next one shares."""

    SAME_KIND = 48  # tokens in common

    def reset(self) -> None:
        super().reset()
        self._kept: list[tuple[list[int], DynamicCache]] = []

    def _generate(self, text: str, count: int, on_token: OnToken) -> None:
        prompt = self.tokenizer.encode(text)

        def common(tokens: list[int]) -> int:
            pairs = enumerate(zip(tokens, prompt[:-1], strict=False))
            return next((at for at, (kept, other) in pairs if kept != other), min(len(tokens), len(prompt) - 1))

        shared, index = max(((common(tokens), at) for at, (tokens, _) in enumerate(self._kept)), default=(0, 0))
        cache = DynamicCache()
        if shared >= self.SAME_KIND:
            tokens, cache = self._kept.pop(index)
            if shared < len(tokens):
                cache.crop(shared - len(tokens))
        self._kept.append((self._continue(prompt, count, on_token, cache)[:-1], cache))


class OldPackage(Plain):
    def reset(self) -> None:
        super().reset()
        package = importlib.import_module("kvboost")
        self._engine = package.KVBoost(self.model, self.tokenizer, max_cache_bytes=2 << 30)

    def warm(self, text: str) -> None:
        self._engine.warm(text)

    def _generate(self, text: str, count: int, on_token: OnToken) -> None:
        self._engine.generate(text, max_new_tokens=count, on_token=on_token)


class Vllm(Peer):
    """vLLM with prefix caching. It runs in a process of its own, from a saved copy of the model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._vllm = importlib.import_module("vllm")
        self._tokens = 0
        self._folder = tempfile.TemporaryDirectory()
        self._loop = asyncio.new_event_loop()
        model.save_pretrained(self._folder.name)
        tokenizer.save_pretrained(self._folder.name)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info() if model.device.type == "cuda" else (1, 1)
        settings = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.85 * free / total, "max_model_len": 4096}

        async def start() -> Any:
            return self._vllm.AsyncLLMEngine.from_engine_args(self._vllm.AsyncEngineArgs(self._folder.name, **settings))

        self._engine = self._wait(start())

    def _wait(self, work: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def generate(self, text: str, count: int, on_token: OnToken) -> None:
        async def stream() -> None:
            settings = self._vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
            given = 0
            async for output in self._engine.generate(text, settings, uuid.uuid4().hex):
                for token in output.outputs[0].token_ids[given:]:
                    on_token(token)
                    given += 1
            self._tokens += len(output.prompt_token_ids) - (output.num_cached_tokens or 0) + given - 1

        self._wait(stream())

    def computed(self) -> int:
        return self._tokens

    def reset(self) -> None:
        self._wait(self._engine.reset_prefix_cache())
        self._tokens = 0

    def close(self) -> None:
        with self._folder:
            self._engine.shutdown()
            self._loop.call_soon_threadsafe(self._loop.stop)


class LlamaCpp(Peer):
    """llama-server, on the same weights and the same token ids. Only a new process forgets all text."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._folder = tempfile.TemporaryDirectory()
        self._server = contextlib.ExitStack()
        self._path = Path(self._folder.name, "model.gguf")
        self._counts = list[int]()
        llama_cpp.write_gguf(self._path, model, tokenizer)
        self._start()

    def generate(self, text: str, count: int, on_token: OnToken) -> None:
        body = {"prompt": self.tokenizer.encode(text), "n_predict": count, "temperature": 0, "top_k": 1}
        options = {"stream": True, "return_tokens": True, "cache_prompt": True, "ignore_eos": True}
        with llama_cpp.post(f"{self._url}/completion", body | options) as lines:
            for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data:")):
                for token in () if event["stop"] else event["tokens"]:
                    on_token(token)
        self._counts.append(event["timings"]["prompt_n"] + event["timings"]["predicted_n"] - 1)

    def computed(self) -> int:
        return sum(self._counts)

    def reset(self) -> None:
        if self._counts:
            self._server.close()
            self._start()

    def close(self) -> None:
        with self._folder:
            self._server.close()

    def _start(self) -> None:
        self._url = self._server.enter_context(llama_cpp.serving(self._path))
        self.generate("Hi", 2, lambda token: None)
        self._counts.clear()


OTHER_PROGRAMS = "kvboost", "vllm", "llama.cpp"
PEERS: dict[str, type[Peer]] = {
    "plain HF": Plain,
    "hand-kept cache": HandKept,
    "kvboost": OldPackage,
    "vllm": Vllm,
    "llama.cpp": LlamaCpp,
    "kvboost-triton": Ours,
    "kvboost-triton-approximate": OursApproximate,
}


def installed() -> list[str]:
    found = {name: bool(importlib.util.find_spec(name)) for name in ("kvboost", "vllm", "gguf")}
    found["llama.cpp"] = found["gguf"] and bool(llama_cpp.PROGRAM)
    return [name for name in PEERS if found.get(name, True)]
