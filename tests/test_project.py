"""The layout, the names and the packaging."""

import importlib
import inspect
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kvboost_triton
from kvboost_triton.backend import registry
from tests.support import tiny

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_imports_point_one_way():
    pytest.importorskip("importlinter")
    check = "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    assert subprocess.call([sys.executable, "-c", check], cwd=ROOT) == 0


@tiny.needs_triton
def test_each_kernel_has_a_reference_implementation_with_its_signature():
    kernels, references, fast = (vars(registry.load(name)) for name in ("triton", "reference", "torch"))
    for name in kernels.keys() - {"name"}:
        assert inspect.signature(kernels[name]) == inspect.signature(references[name]) == inspect.signature(fast[name])


@pytest.mark.slow
@tiny.needs_triton
def test_a_kernel_with_no_gpu_says_what_to_do():
    program = """
import pytest, torch
from kvboost_triton.backend import registry
from kvboost_triton.kernels.norm import rms_norm
assert all(hasattr(op, "__wrapped__") for op in vars(registry.load("triton")).values() if callable(op))
with pytest.raises(RuntimeError, match="NVIDIA GPU.*kvboost_triton.reference.norm.rms_norm.*TRITON_INTERPRET=1"):
    rms_norm(torch.ones(2, 8), torch.ones(8), 1e-6)
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.call([sys.executable, "-c", program], env=environment) == 0


def test_every_public_name_resolves():
    assert [getattr(kvboost_triton, name).__name__ for name in kvboost_triton.__all__] == kvboost_triton.__all__


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_elsewhere_without_triton(llama, tmp_path):
    if not importlib.util.find_spec("build.__main__" if importlib.util.find_spec("build") else "build"):
        pytest.skip("the build package is not installed")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.check_call([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], cwd=tmp_path)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["kvboost_triton"]
    expected = {path.relative_to(ROOT) for path in (ROOT / "kvboost_triton").glob("*/*.py")}
    assert {path.relative_to(site) for path in site.glob("*/*/*.py")} == expected

    llama.save_pretrained(tmp_path / "model")
    tiny.TOKENIZER.save_pretrained(tmp_path / "model")
    program = (
        "import sys; sys.modules['triton'] = None; import kvboost_triton; print(kvboost_triton.__file__);"
        "print(kvboost_triton.CPUPagedEngine.from_pretrained('../model').generate([1, 2, 3], 4).output_token_ids)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert output.splitlines() == [str(site / "kvboost_triton/__init__.py"), str(tiny.hf_generate(llama, [1, 2, 3], 4))]
