"""The disk tier, with real files and processes."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import filelock
import pytest
import safetensors.numpy
import torch

from bench.inside import Inside
from kvboost_triton import KVBoost
from kvboost_triton.kv.transfer import Transfer
from kvboost_triton.runtime.verify import compare
from tests.support import tiny
from tests.support.disk_cache import files

A = tiny.tokens(100, 1)
B = tiny.tokens(100, 2)
pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and file modes")
_PROGRAM = """
import os, resource, signal, sys
from kvboost_triton import KVBoost
from kvboost_triton.reuse import lookup
from tests.support import tiny
lookup.MIN_SECONDS = 60  # as the fixture sure_hits does
model, A = tiny.model("llama"), tiny.tokens(100, 1)
def start(folder=sys.argv[1], **options):  # on the reference implementations, since Triton writes files of its own
    options.update(backend="torch", chunk_size=32, num_blocks=64, disk_cache_dir=folder)
    return KVBoost(model, tiny.TOKENIZER, **options)
"""


def spawn(code, folder, **environment):
    command = [sys.executable, "-c", _PROGRAM + code, folder]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    errors = process.communicate()[1]
    assert process.returncode == status, errors
    return errors


@pytest.fixture
def start(llama, tmp_path):
    def start(model=llama, **options):
        options = {"chunk_size": 32, "num_blocks": 64, "disk_cache_dir": tmp_path, **options}
        return KVBoost(model, tiny.TOKENIZER, **options)

    return start


@pytest.fixture
def stored(start, tmp_path):
    with start() as engine:
        engine.warm(A)
    return files(tmp_path)


@pytest.fixture
def restart(start, llama):
    """Asks about A in a new engine, twice. Returns how much was cached at first, and the warnings."""

    def restart(model=llama, **options):
        with warnings.catch_warnings(record=True, action="always") as warned, start(model, **options) as engine:
            results = [engine.generate(A, 3, "prefix_cache") for _ in range(2)]
            expected = engine.generate(A, 3, "baseline")
            tiny.assert_idle(engine)
        assert [result.output_token_ids for result in results] == [expected.output_token_ids] * 2
        assert options.get("dtype") or compare(expected, results[0]).kl < 1e-9
        return results[0].cached_tokens, [str(warning.message) for warning in warned]

    return restart


def assert_one(messages, words):
    assert [words in message for message in messages] == [True], messages


@pytest.mark.slow
def test_a_normal_exit_completes_the_folder_whatever_the_hash_seed(start, llama, tmp_path):
    folder = tmp_path / "made"
    finish(spawn("engine = start(); engine.warm(A); engine.warm(tiny.tokens(100, 2))", folder, PYTHONHASHSEED="77"))
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    with start(disk_cache_dir=folder) as engine:
        result = engine.generate([*A[:77], 257], 4)
        tiny.assert_as_hf(result, llama, [*A[:77], 257], 4)
        moved = engine.generate([257] * 7 + B + [257], 1, approximate_reuse=True)
        assert (result.cached_tokens, moved.cached_tokens + moved.recomputed_tokens) == (77, 100)
        assert engine.cache_stats()["disk_hits"] == 3 + 4
        assert engine.generate(A, 1, cache_salt="other", approximate_reuse=True).cached_tokens == 0


def test_provenance_is_kept(start, llama):
    with start(recompute_strategy="query") as engine:
        engine.warm(A)
        assert not engine.generate([257] * 7 + A + B, 1).exact
    with start() as engine:
        result = engine.generate([258] * 5 + B + [257] * 12, 1, approximate_reuse=True)
        assert (result.cached_tokens + result.recomputed_tokens, result.exact) == (100, False)
        for prompt in B, [257] * 7 + A + B:
            tiny.assert_as_hf(engine.generate(prompt, 2, "prefix_cache"), llama, prompt, 2)


def test_flush_makes_text_visible_to_an_engine_that_is_already_open(start, llama):
    with start() as writer, start(max_cache_bytes=0, max_chunks=0) as reader:
        assert reader.generate(B, 1).cached_tokens == 0
        writer.warm(A)
        writer.flush()
        result = reader.generate(A, 3)
        tiny.assert_as_hf(result, llama, A, 3)
        assert result.cached_tokens == 99
        reader.flush()
        writer.reset_cache()
        assert reader.generate(A, 1).cached_tokens == 0


def test_reset_erases_only_this_models_files(start, stored, tmp_path):
    with pytest.warns(UserWarning, match="no cache for this model"), start(kv_cache_bits=8) as engine:
        engine.warm(A)
        engine.flush()
        assert len(files(tmp_path)) == 8
        engine.reset_cache()
        assert files(tmp_path) == stored


def test_the_budget_keeps_the_start_of_a_text_and_then_what_is_in_use(start, restart, tmp_path):
    def total():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    with start(disk_cache_bytes=40_000) as engine:
        engine.warm(A)
        engine.flush()
        assert engine.cache_stats()["disk_bytes"] == total() <= 40_000
    assert restart(disk_cache_bytes=40_000) == (64, [])
    with start(disk_cache_bytes=130_000) as engine:
        for document in range(12):
            engine.warm(tiny.tokens(32, 100 + document))
            engine.warm(A)
            engine.flush()
            assert total() <= 130_000
    assert restart() == (99, [])
    start(disk_cache_bytes=20_000).close()
    assert total() <= 20_000


@pytest.mark.slow
def test_processes_share_a_folder_within_one_budget(start, llama, tmp_path):
    code = """
engine = start(disk_cache_bytes=300_000, max_cache_bytes=0, max_chunks=0)
open(f"{sys.argv[1]}-{os.environ['NAME']}", "w").close()
while not all(os.path.exists(f"{sys.argv[1]}-{name}") for name in "12"):
    os.sched_yield()
for turn in range(40):
    for text in A, tiny.tokens(70, 10 + turn * int(os.environ["NAME"])):
        tiny.assert_as_hf(engine.generate(text, 2), model, text, 2)
assert engine.cache_stats()["disk_hits"] > 0
"""
    folder = tmp_path / "shared"
    for process in [spawn(code, folder, NAME=name) for name in "12"]:
        assert "Warning" not in finish(process)
    assert 200_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 300_000


@pytest.mark.slow
def test_kill_9_in_mid_write(restart, tmp_path):
    code = """
utime, written = os.utime, []
def die_on_the_third(path, **options):
    written.append(path)
    if len(written) == 3:
        os.truncate(path, 5000)
        os.kill(os.getpid(), signal.SIGKILL)
    utime(path, **options)
os.utime = die_on_the_third
start().warm(A)
"""
    finish(spawn(code, tmp_path), -signal.SIGKILL)
    cached, messages = restart()
    assert cached == 64
    assert_one(messages, "an interrupted write")
    assert restart() == (99, [])


@pytest.mark.slow
def test_a_full_disk(restart, tmp_path):
    code = """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
with start() as engine:
    for text in A, A[::-1], A:
        tiny.assert_as_hf(engine.generate(text, 3), model, text, 3)
        engine.flush()
    assert engine.cache_stats()["disk_chunks"] == 0
"""
    assert finish(spawn(code, tmp_path)).count("cannot write to the disk cache") == 1
    assert restart() == (0, [])


@pytest.mark.slow
def test_a_read_only_folder_is_still_read(stored, tmp_path):
    code = """
import tempfile
with tempfile.TemporaryDirectory() as scratch:  # everything is imported while that is still allowed
    with start(scratch) as engine:
        tiny.assert_as_hf(engine.generate(A, 3), model, A, 3)
os.chdir(sys.argv[1])
if os.getuid() == 0:  # whom modes do not bind
    os.seteuid(65534)
with start() as engine:
    for text, cached in (A, 99), (A[::-1], 0):
        result = engine.generate(text, 3)
        tiny.assert_as_hf(result, model, text, 3)
        assert result.cached_tokens == cached
"""
    with tempfile.TemporaryDirectory() as name:  # where any user can reach it
        folder = Path(shutil.copytree(tmp_path, name, dirs_exist_ok=True))
        for path in *folder.iterdir(), folder:
            path.chmod(0o555)
        assert finish(spawn(code, folder)).count("cannot write to the disk cache") == 1


def test_a_path_that_is_no_folder(restart, tmp_path):
    (tmp_path / "file").write_text("mine")
    cached, messages = restart(disk_cache_dir=tmp_path / "file")
    assert (cached, (tmp_path / "file").read_text()) == (0, "mine")
    assert_one(messages, "cannot write")


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_truncated_file(keep, stored, restart):
    stored[1].write_bytes(stored[1].read_bytes()[:keep])
    cached, messages = restart()
    assert cached == 32
    assert_one(messages, stored[1].name)
    assert restart() == (99, [])


@pytest.mark.parametrize("where", [0, 20, b'"start', b'"provenance', b'"root', -16384 - 50, -9000, -1])
def test_a_flipped_byte(where, stored, restart):
    for path in stored[1:3]:
        data = bytearray(path.read_bytes())
        data[
            data.index(where) + len(where) + (6 if b"root" in where else 4) if isinstance(where, bytes) else where
        ] ^= 1
        path.write_bytes(data)
    cached, messages = restart()
    assert cached == 32
    assert_one(messages, "is damaged")
    assert restart() == (99, [])


def test_a_file_under_anothers_name(stored, restart):
    shutil.copy(stored[2], stored[1])
    cached, messages = restart()
    assert cached == 32
    assert_one(messages, "another chunk")


def test_foreign_files_are_left_alone(stored, restart, tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "model.safetensors")
    (tmp_path / "notes.txt").write_bytes(bytes(100_000))
    (tmp_path / "folder").mkdir()
    cached, messages = restart(disk_cache_bytes=60_000)
    assert cached == 99
    assert_one(messages, "not a cache file")
    assert all((tmp_path / name).exists() for name in ("model.safetensors", "notes.txt", "folder"))


def test_a_newer_format_is_left_alone(stored, restart):
    newer = stored[1].read_bytes().replace(b'"version":"1"', b'"version":"2"')
    stored[1].write_bytes(newer)
    cached, messages = restart()
    assert (cached, stored[1].read_bytes()) == (32, newer)
    assert_one(messages, "format version 2")


@pytest.mark.parametrize("change", ["dtype", "bits", "chunk size", "weight", "config"])
def test_another_model_gets_no_hit(change, stored, restart):
    model = tiny.model("llama", **({"rms_norm_eps": 0.1} if change == "config" else {}))
    if change == "weight":
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight[17, 3] += 1e-6
    options = {"dtype": {"dtype": "bfloat16"}, "bits": {"kv_cache_bits": 8}, "chunk size": {"chunk_size": 16}}
    cached, messages = restart(model, **options.get(change, {}))
    assert cached == 0
    assert_one(messages, "no cache for this model")
    assert restart() == (99, [])


def test_a_folder_that_vanishes_under_an_engine(start, stored, llama, tmp_path):
    with start() as engine:
        shutil.rmtree(tmp_path)
        result = engine.generate(A, 3)
        tiny.assert_as_hf(result, llama, A, 3)
        assert result.cached_tokens == 0
    assert len(files(tmp_path)) == 4


def test_the_header_is_as_documented(stored):
    with safetensors.safe_open(stored[1], "numpy") as file:
        metadata = file.metadata()
        tokens = file.get_tensor("tokens").tolist()
    manual = (Path(__file__).parents[2] / "docs/disk-format.md").read_text()
    assert [name for name in [*metadata, *json.loads(metadata["chunk"])] if f"`{name}`" not in manual] == []
    assert tokens == A[32:64]


def test_an_ancestor_that_was_evicted_from_disk_is_written_again(start, restart):
    with start(disk_cache_bytes=200_000, num_blocks=256) as engine:
        engine.warm(A[:64])
        for document in range(8):
            engine.warm(tiny.tokens(64, 50 + document))
            engine.flush()
        engine.warm(A)
    assert restart() == (99, [])


def test_reset_erases_files_that_this_engine_has_not_seen(start, tmp_path):
    with start() as engine:
        with start() as other:
            other.warm(A)
        engine.reset_cache()
        assert (files(tmp_path), engine.generate(A, 1).cached_tokens) == ([], 0)


def test_a_lock_that_is_never_released(start, stored, tmp_path, monkeypatch):
    monkeypatch.setattr("kvboost_triton.storage.disk_files.LOCK_SECONDS", 0.05)
    with start() as engine, filelock.FileLock(tmp_path / ".kvboost-lock"), pytest.warns(match="cannot remove"):
        engine.reset_cache()


@pytest.mark.parametrize("failures", [1, 2])
def test_running_out_of_device_memory_in_a_save(failures, start, restart, monkeypatch):
    copy = Transfer._copy
    left = [torch.OutOfMemoryError()] * failures

    def fail(*args, **options):
        if left:
            raise left.pop()
        copy(*args, **options)

    monkeypatch.setattr(Transfer, "_copy", fail)
    with start() as engine:
        for _ in range(failures):
            engine.warm(A)
            engine.flush()
    assert restart() == (99, [])


def test_a_dequantised_chunk_that_leaves_the_pool_before_it_is_written_again(start, tmp_path):
    with start(kv_cache_bits=8) as engine, start(kv_cache_bits=8) as other:
        engine.warm(A)
        inside = Inside(engine)
        inside.demote()
        engine.flush()
        other.reset_cache()  # so the files are gone, and loading from the host queues them again
        with tiny.watching_steps(engine, lambda number: inside.store.demote()):
            assert engine.generate(A, 2).cached_tokens == 99
        tiny.assert_idle(engine)
