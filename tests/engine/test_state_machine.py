"""Any order of warming, generating, cancelling, evicting and restarting."""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton.kv import staging
from tests.support import families, tiny
from tests.support.examples import examples

_parts = st.sampled_from([tiny.tokens(length, length) for length in (3, 20, 50, 64, 90)])
prompts = st.lists(_parts, min_size=1, max_size=4).map(lambda parts: [token for part in parts for token in part])


@pytest.fixture(autouse=True)
def _sure_hits(sure_hits):
    """A missed storage deadline would warn, and so fail the run."""


class Engine(RuleBasedStateMachine):
    engine = None
    model = tiny.model("llama")
    blocks = (3, 12, 40)

    @initialize(
        bits=st.sampled_from([16, 16, 8, 4]),
        size=st.integers(0, 2),
        memory=st.sampled_from([0, 20_000, 70_001, 1 << 20]),
        disk=st.sampled_from([None, 50_000, 1 << 20]),
        own_memory=st.booleans(),
    )
    def set_up(self, bits, size, memory, disk, own_memory):
        self.folder = Path(tempfile.mkdtemp())
        self.own_memory = own_memory
        self.options = {
            "kv_cache_bits": bits,
            "num_blocks": self.blocks[size],
            "max_cache_bytes": memory,
            "disk_cache_bytes": disk,
        }
        self.options |= {"disk_cache_dir": disk and self.folder, "chunk_size": 32, "prefill_chunk_size": 60}
        self.restart()

    @rule()
    def restart(self):
        self.close()
        with (
            mock.patch("kvboost_triton.device.has_own_memory", lambda device: self.own_memory),
            mock.patch.object(staging, "BUFFER_BYTES", 10_000),
        ):
            self.engine = KVBoost(self.model, tiny.TOKENIZER, **self.options)
        Inside(self.engine).poison()

    @rule(prompt=prompts)
    def warm(self, prompt):
        stored = self.engine.warm(prompt).chunks_stored
        # The disk may still refuse the files, and reading past the pool needs pages that cached text may be in.
        if (
            not self.options["disk_cache_dir"]
            and not (Inside(self.engine).pool.window_pages or Inside(self.engine).pool.spec.states)
            and len(prompt) <= 16 * self.options["num_blocks"]
        ):
            assert self.engine.generate(prompt, 0).cached_tokens > 32 * (stored - 1)

    @rule(batch=st.lists(prompts, min_size=1, max_size=3), approximate=st.booleans(), count=st.integers(1, 18))
    def generate(self, batch, approximate, count):
        results = self.engine.generate_batch(batch, count, approximate_reuse=approximate)
        for prompt, result in zip(batch, results, strict=True):
            if result.exact or (not approximate and self.options["kv_cache_bits"] == 16):
                families.assert_as_hf(result, self.model, prompt)
                assert result.generated_tokens == count
            elif not approximate and self.options["kv_cache_bits"] == 8:
                assert (
                    torch.from_numpy(result.first_token_logits) - tiny.hf_logits(self.model, prompt)
                ).abs().max() < 0.5

    @rule(prompt=prompts, step=st.integers(0, 4))
    def cancel(self, prompt, step):
        with tiny.paused(self.engine, step) as reached:
            generation = self.engine.submit(prompt, 9, approximate_reuse=True)
            reached()
            generation.cancel()
        assert generation.result().finish_reason == "cancelled"

    @rule(prompt=prompts, step=st.integers(0, 4), everything=st.booleans())
    def lose_the_cache_under_a_request(self, prompt, step, everything):
        store = Inside(self.engine).store
        lose = store.clear if everything else store.demote
        with tiny.watching_steps(self.engine, lambda number: number == step and lose()):
            self.generate([prompt], approximate=False, count=9)

    @rule()
    def evict(self):
        Inside(self.engine).demote()
        assert self.engine.paged_stats()["used_blocks"] == 0

    @invariant()
    def pages_and_budgets(self):
        assert self.engine.paged_stats()["active_blocks"] == 0
        inside = Inside(self.engine)
        inside.call(lambda: tiny.assert_sound(inside.store, []))
        stats = self.engine.cache_stats()
        used = stats["host_bytes"] if self.own_memory else round(stats["hot_memory_mb"] * 1e6)
        assert used <= self.options["max_cache_bytes"]

    def close(self):
        if self.engine:
            self.engine.close()
            assert sum(path.stat().st_size for path in self.folder.iterdir()) <= (self.options["disk_cache_bytes"] or 0)

    def teardown(self):
        self.close()
        if self.engine:
            shutil.rmtree(self.folder)


class WithWindowPages(Engine):
    """Two shapes of KV, of which one slides. The smallest pool that has window pages is outgrown too."""

    model = families.model("gemma4_unified_text", sliding_window=12, global_head_dim=64)
    blocks = (16, 18, 30)


class Hybrid(Engine):
    """A snapshot takes 2 pages, and goes straight to the tiers from the smallest pool. Steps overlap."""

    model = families.model("qwen3_5_text")

    def __init__(self):
        super().__init__()
        self.overlap = mock.patch("kvboost_triton.device.Download.under_way", True)
        self.overlap.start()

    def teardown(self):
        super().teardown()
        self.overlap.stop()


TestEngine = Engine.TestCase
TestWithWindowPages = WithWindowPages.TestCase
TestHybrid = Hybrid.TestCase
TestHybrid.settings = examples(25, stateful_step_count=14)
TestEngine.settings = examples(60, stateful_step_count=14)
TestWithWindowPages.settings = TestEngine.settings
