"""A slow tier holds up only the requests that read from it, and those for no longer than computing would take.

A tier is held by an event, not slowed by a clock: a scheduler that waited for it would never finish these tests.
"""

import contextlib
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton.reuse import lookup
from kvboost_triton.storage import disk, threads, writer
from tests.support import tiny

A = tiny.tokens(100, 1)
B = tiny.tokens(100, 2)
SLOW = "disk cache has been slower than computing"
DEFAULT_MIN_SECONDS = lookup.MIN_SECONDS  # before `sure_hits` lifts it


@pytest.fixture
def reader(make_engine, llama, tmp_path):
    """Makes engines that have A only on disk."""
    with KVBoost(llama, tiny.TOKENIZER, chunk_size=32, num_blocks=16, disk_cache_dir=tmp_path) as engine:
        engine.warm(A)
    return lambda **options: make_engine(disk_cache_dir=tmp_path, **options)


@contextlib.contextmanager
def held(engine, method):
    """Holds the disk's scans or reads until the block ends. Yields a function that waits for one to begin."""
    files = Inside(engine).disk_reader
    reached = threading.Event()
    resume = threading.Event()
    original = getattr(files, method)
    setattr(files, method, lambda *args: (reached.set(), resume.wait(), original(*args))[-1])
    try:
        yield lambda: reached.wait(60)
    finally:
        resume.set()


def impatient(engine):
    Inside(engine).cache.deadline.min_seconds = 0.0
    return engine


def assert_others_go_on(engine, llama):
    tiny.assert_as_hf(engine.submit(B, 5, "baseline").result(60), llama, B, 5)


@pytest.mark.parametrize("method", ["scan", "read"])
def test_requests_wait_for_the_disk_while_others_go_on_and_then_share_one_read(method, reader, llama):
    engine = reader(max_batch_size=2)
    with held(engine, method) as reached:
        waiting = [engine.submit(A + [token] * 20, 3) for token in (1, 2)]
        reached()
        assert_others_go_on(engine, llama)
    for token, generation in enumerate(waiting, 1):
        tiny.assert_as_hf(generation.result(), llama, A + [token] * 20, 3)
        assert generation.result().cached_tokens == 100
    assert engine.cache_stats()["disk_hits"] == 4


@pytest.mark.parametrize("opening", [1, 20])
def test_requests_that_open_alike_read_side_by_side_up_to_a_batch(opening, make_engine, llama, tmp_path):
    prompts = [A[:opening] + tiny.tokens(60, seed) for seed in range(10, 16)]
    with KVBoost(llama, tiny.TOKENIZER, chunk_size=32, num_blocks=64, disk_cache_dir=tmp_path) as engine:
        engine.generate_batch(prompts, 0)
    engine = make_engine(disk_cache_dir=tmp_path, max_batch_size=3)
    engine.generate([8] * 20, 0)  # after which the disk is known to be unchanged
    with held(engine, "read"):
        waiting = [engine.submit(prompt, 3) for prompt in prompts]
        while len(Inside(engine).scheduler.fetching) < 3:
            assert_others_go_on(engine, llama)
        assert_others_go_on(engine, llama)
        assert len(Inside(engine).scheduler.fetching) == 3
    for prompt, generation in zip(prompts, waiting, strict=True):
        tiny.assert_as_hf(generation.result(), llama, prompt, 3)
        assert generation.result().cached_tokens == len(prompt) - 1


@pytest.mark.parametrize(("method", "cached"), [("scan", 100), ("read", 0)])
@pytest.mark.parametrize(("pages", "approximate"), [(256, False), (256, True), (4, False)])
def test_a_request_computes_what_takes_longer_to_come(method, cached, pages, approximate, reader, llama):
    engine = reader(num_blocks=pages, approximate_reuse=approximate)
    with held(engine, method), pytest.warns(UserWarning, match=SLOW) as caught:
        if method == "read":
            impatient(engine)
        else:  # only the lookup is to be given up
            unknown_tokens = 20
            Inside(engine).cache.deadline.allowance = lambda tokens: -1 if tokens == unknown_tokens else 60
        result = engine.submit(A + B[:20], 3).result(60)
    tiny.assert_as_hf(result, llama, A + B[:20], 3)
    assert (result.cached_tokens, len(caught)) == (cached, 1)


def test_with_the_default_deadline_a_disk_that_hangs_is_given_up(reader, llama, monkeypatch):
    monkeypatch.setattr(lookup, "MIN_SECONDS", DEFAULT_MIN_SECONDS)
    engine = reader()
    with held(engine, "read"), pytest.warns(UserWarning, match=SLOW):
        result = engine.submit(A, 3).result(30)
    tiny.assert_as_hf(result, llama, A, 3)
    assert result.cached_tokens == 0


def test_a_moved_span_that_takes_too_long_is_computed(reader, llama):
    engine = reader(approximate_reuse=True)
    prompt = [9, *A, *B[:14]]
    assert engine.generate([8] * 20, 0).exact  # after which the disk is known to be unchanged
    with held(impatient(engine), "read"), pytest.warns(UserWarning, match=SLOW):
        tiny.assert_as_hf(engine.submit(prompt, 3).result(60), llama, prompt, 3)


@pytest.mark.parametrize("end", ["cancel", "reset", "close"])
def test_a_fetch_that_is_overtaken(end, reader, llama, tmp_path):
    with KVBoost(llama, tiny.TOKENIZER, chunk_size=32, num_blocks=16, disk_cache_dir=tmp_path) as engine:
        with held(engine, "read") as reached:
            generation = engine.submit(A, 3)
            reached()
            assert engine.paged_stats()["active_blocks"] == 7
            {"cancel": generation.cancel, "reset": engine.reset_cache, "close": engine.close}[end]()
            assert end == "reset" or generation.result(60).finish_reason == "cancelled"
        if end == "reset":
            tiny.assert_as_hf(generation.result(), llama, A, 3)
        if end != "close":
            tiny.assert_idle(engine)


def test_a_fetch_gives_its_pages_to_a_running_request(reader, llama):
    engine = reader(num_blocks=12)
    with held(engine, "read") as reached:
        fetching = engine.submit(A, 3)
        reached()
        tiny.assert_as_hf(engine.submit(B[:10], 90, "baseline").result(60), llama, B[:10], 90)
    tiny.assert_as_hf(fetching.result(), llama, A, 3)
    assert (fetching.result().cached_tokens, engine.paged_stats()["preemptions"]) == (99, 1)


def test_a_fetch_of_many_batches_that_fails_midway(reader, llama, monkeypatch):
    monkeypatch.setattr("kvboost_triton.reuse.fetch.READ_BYTES", 1)
    engine = reader()
    transfer = Inside(engine).store.transfer
    outcomes = [ZeroDivisionError(), None]

    def load(chunk_transfers, load=transfer.load):
        if outcomes and (error := outcomes.pop()):
            raise error
        load(chunk_transfers)

    transfer.load = load
    with pytest.raises(ZeroDivisionError):
        engine.generate(A, 3)
    tiny.assert_as_hf(result := engine.generate(A, 3), llama, A, 3)
    assert (result.cached_tokens, engine.cache_stats()["disk_hits"]) == (99, 4)


def test_another_process_holds_the_lock(make_engine, llama, tmp_path, monkeypatch):
    """Then the writer waits: and with it a flush and a reset, but not a hit on what it has yet to write."""
    monkeypatch.setattr("kvboost_triton.storage.disk_files.LOCK_SECONDS", 600)
    engine = make_engine(disk_cache_dir=tmp_path, max_cache_bytes=0, max_chunks=0)
    with ThreadPoolExecutor() as pool, filelock.FileLock(tmp_path / ".kvboost-lock"):
        engine.warm(A)
        flushed = pool.submit(engine.flush)
        tiny.assert_as_hf(result := engine.submit(A, 3).result(60), llama, A, 3)
        assert (result.cached_tokens, engine.cache_stats()["disk_hits"]) == (99, 4)
        erased = pool.submit(engine.reset_cache)
        assert_others_go_on(engine, llama)
        assert not (flushed.done() or erased.done())
    assert (flushed.result(), erased.result(), list(tmp_path.glob("*.safetensors"))) == (None, None, [])


def test_behind_a_full_backlog_only_warming_waits(make_engine, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost_triton.storage.disk_files.LOCK_SECONDS", 600)
    monkeypatch.setattr(writer, "BACKLOG_BYTES", 1)
    monkeypatch.setattr(disk, "MAX_BACKLOG_BYTES", 30_000)
    engine = make_engine(disk_cache_dir=tmp_path, num_blocks=8)
    with filelock.FileLock(tmp_path / ".kvboost-lock"):
        engine.warm(A)
        warming = engine.submit(A[::-1], 0)
        with pytest.warns(UserWarning, match="cannot keep up"):
            tiny.assert_as_hf(engine.submit(B, 3).result(60), llama, B, 3)
        with pytest.raises(TimeoutError):
            warming.result(0)
    assert warming.result().prompt_tokens == 100


def test_a_missed_deadline_skips_a_tier_for_a_while_but_not_for_longer_prompts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(lookup, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    deadline = lookup.TierDeadline()
    deadline.min_seconds = 0.1
    deadline.note_prefill(10_000, 1.0)
    assert [deadline.allowance(tokens) for tokens in (1, 100_000)] == pytest.approx([0.1, 10], rel=0.02)
    with pytest.warns(UserWarning, match="remote cache has been slower"):
        deadline.note_miss("remote", "read", 0.2)
    deadline.note_miss("remote", "read", 0.1)
    assert [deadline.skips("remote", "read", seconds) for seconds in (0.1, 0.2, 0.3)] == [True, True, False]
    assert not deadline.skips("remote", "lookup", 0.1)
    assert not deadline.skips("disk", "read", 0.1)
    clock[0] += lookup.SKIP_SECONDS
    assert not deadline.skips("remote", "read", 0.1)


def test_after_a_short_read_has_missed_its_deadline_a_long_one_is_still_made(reader, llama):
    engine = reader()
    Inside(engine).cache.deadline.allowance = lambda tokens: 0 if tokens < 50 else 60
    with held(engine, "read"), pytest.warns(UserWarning, match=SLOW):
        assert engine.submit(A[:10], 1).result(60).cached_tokens == 0
    assert engine.generate(A[:40], 1).cached_tokens <= 10  # the disk is skipped, though it would now answer
    tiny.assert_as_hf(result := engine.generate(A, 3), llama, A, 3)
    assert result.cached_tokens == 99


def test_a_burst_is_no_slow_tier(monkeypatch):
    clock = [1.0]
    begun = threading.Semaphore(0)
    gate = threading.Semaphore(0)
    monkeypatch.setattr(threads, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    reader = threads.Background("reader")
    jobs = [reader.submit(lambda: (begun.release(), gate.acquire())) for _ in range(5)]
    for job in jobs:
        begun.acquire()
        clock[0] += 1
        assert jobs[-1].seconds() == 1  # for which the queue has stood still
        gate.release()
        job.result()
    reader.close()
    assert [job.seconds() for job in jobs] == [1] * 5
