"""Disk caches that a release has written still open, under the same identities."""

import shutil

import pytest

from kvboost_triton.runtime.verify import compare
from tests import samples
from tests.support import families
from tests.support.disk_cache import files


@pytest.mark.parametrize(("bits", "kl"), [(16, 1e-9), (8, 1e-3), (4, 0.1)])
def test_files_of_format_version_1_still_open(bits, kl, tmp_path):
    shutil.copytree(samples.FOLDER / "disk-v1", tmp_path, dirs_exist_ok=True)
    with samples.engine(tmp_path, bits) as engine:
        result = engine.generate([*samples.TEXT, 9], 1)
        assert result.cached_tokens == len(samples.TEXT)
        assert compare(engine.generate([*samples.TEXT, 9], 1, "baseline"), result).kl < kl


@pytest.mark.parametrize(("kind", "bits"), samples.LAYOUTS)
def test_files_of_every_layout_still_open(kind, bits, tmp_path):
    shutil.copytree(samples.FOLDER / "layouts-v1" / kind, tmp_path, dirs_exist_ok=True)
    with samples.engine(tmp_path, bits, kind) as engine:
        result, plain = (engine.generate([*samples.TEXT, 9], 1, mode) for mode in ("prefix_cache", "baseline"))
    assert result.cached_tokens == len(samples.TEXT) - (8 if kind in families.RECURRENT else 0)
    assert (result.first_token_logits - plain.first_token_logits).std() < {16: 1e-4, 8: 0.02}[
        bits
    ] * plain.first_token_logits.std()


def test_the_identity_is_what_it_was_released_as(tmp_path):
    """For every kind of layer, since the stored samples are of a plain Llama."""
    identities = {}
    for kind in "llama", "gemma2", "qwen2", "phi3", "longrope":
        with samples.engine(tmp_path / kind, 16, kind) as engine:
            engine.warm([1])
        identities[kind] = files(tmp_path / kind)[0].name[:16]
    assert identities == samples.IDENTITIES
