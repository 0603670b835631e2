"""Nothing in a cache folder leads the engine to a file outside it."""

import os
import threading

import pytest

from kvboost_triton import KVBoost
from kvboost_triton.storage.disk_files import LEDGER, LOCK, UNFINISHED, Folder
from tests.support import tiny

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses links and file modes")
TEXT = tiny.tokens(100, 1)
NOTES = "my notes " * 100
CHUNK = f"{'0' * 16}-{'0' * 64}.safetensors"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cache").mkdir(mode=0o700)
    return tmp_path / "cache"


@pytest.fixture
def notes(tmp_path):
    """A file outside the folder, which a test must leave as it is."""
    path = tmp_path / "notes.txt"
    path.write_text(NOTES)
    os.utime(path, ns=(1, 1))
    yield path
    assert (path.read_text(), path.stat().st_mtime_ns) == (NOTES, 1)


@pytest.fixture
def cached(llama):
    def cached(folder):
        with KVBoost(llama, tiny.TOKENIZER, chunk_size=32, num_blocks=16, disk_cache_dir=folder) as engine:
            result = engine.generate(TEXT, 1)
        tiny.assert_as_hf(result, llama, TEXT, 1)
        return result.cached_tokens

    return cached


@pytest.mark.parametrize("link", [os.symlink, os.link], ids=["symbolic", "hard"])
@pytest.mark.parametrize("name", [LEDGER, LOCK])
def test_a_link_in_place_of_the_ledger_or_the_lock(name, link, folder, notes, cached):
    link(notes, folder / name)
    with pytest.warns(UserWarning, match=f"{name} is a link.*remove it"):
        cached(folder)
    (folder / name).unlink()
    assert [cached(folder), cached(folder)] == [0, 99]


@pytest.mark.parametrize("name", [LEDGER, LOCK, UNFINISHED])
def test_a_link_to_nowhere_makes_no_file(name, folder, tmp_path, cached):
    (folder / name).symlink_to(tmp_path / "new")
    with pytest.warns(UserWarning, match=name):
        cached(folder)
    assert not (tmp_path / "new").exists()


def test_links_that_come_while_the_folder_is_in_use(folder, notes):
    files = Folder(folder, 10_000)
    files.prepare()
    for name in UNFINISHED, CHUNK:
        (folder / name).symlink_to(notes)
    files.touch({CHUNK: 5})
    assert files.write(CHUNK, b"data", 7)
    assert ((folder / CHUNK).is_symlink(), (folder / CHUNK).read_bytes()) == (False, b"data")
    (folder / LEDGER).unlink()
    (folder / LEDGER).symlink_to(notes)
    with pytest.raises(OSError, match="is a link"):
        files.remove([CHUNK])


def test_a_link_to_a_chunk_is_not_read(folder, tmp_path, cached):
    cached(folder)
    second = sorted(folder.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)[1]
    second.symlink_to(second.rename(tmp_path / "elsewhere"))
    with pytest.warns(UserWarning, match="follows no link"):
        assert cached(folder) == 32
    assert cached(folder) == 99


def test_the_folders_own_path_may_be_a_link(folder, tmp_path, cached):
    (tmp_path / "link").symlink_to(folder)
    assert [cached(tmp_path / "link"), cached(tmp_path / "link")] == [0, 99]


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o702], ids=oct)
def test_a_folder_that_anyone_can_write_is_refused(mode, folder, cached):
    folder.chmod(mode)
    threads = set(threading.enumerate())
    with pytest.raises(ValueError, match=r"anyone can write.*chmod o-w"):
        cached(folder)
    assert (list(folder.iterdir()), set(threading.enumerate()) - threads) == ([], set())
    assert [cached(folder / "mine"), cached(folder / "mine")] == [0, 99]


def test_a_group_may_share_a_folder_until_it_is_opened_to_all(folder):
    folder.chmod(0o770)
    files = Folder(folder, 10_000)
    assert files.write(CHUNK, b"data", 7)
    folder.chmod(0o777)
    with pytest.raises(PermissionError, match="anyone can write"):
        files.write(CHUNK.replace("0", "1"), b"data", 8)
