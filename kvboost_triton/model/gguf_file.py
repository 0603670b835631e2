"""GGUF files, through transformers' own reader. Their weights are unpacked at load."""

from __future__ import annotations

import contextlib
import importlib.util
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from kvboost_triton import device as devices
from kvboost_triton.model import support
from kvboost_triton.options import EngineOptions


@contextlib.contextmanager
def _named(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, KeyError, struct.error) as error:
        raise ValueError(f"{file} cannot be read as a GGUF model: {error}") from error


def load(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[PreTrainedModel, Any]:
    if missing := [package for package in ("gguf", "accelerate") if not importlib.util.find_spec(package)]:
        raise RuntimeError(f'gguf_file needs {" and ".join(missing)}: in a checkout, run pip install ".[gguf]"')
    file, device = Path(name, hub["gguf_file"]), devices.resolve(options.device)
    if Path(name).is_dir() and not file.is_file():
        raise OSError(f"there is no file {file}")
    # transformers would prefer a file of that name in the working folder.
    hub = {**hub, "gguf_file": str(file.absolute() if file.is_file() else hub["gguf_file"])}
    half = "bfloat16" if (devices.capability(device) or 0) >= 80 else "float16"
    dtype = options.dtype or ("float32" if device.type == "cpu" else half)
    with _named(file):
        config = AutoConfig.from_pretrained(name, **hub)
    support.check_config(config, options.strict)
    unpacked = (
        {"quantization_config": transformers.GgufConfig(dequantize=True)} if hasattr(transformers, "GgufConfig") else {}
    )
    with _named(file):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, output_loading_info=True, **unpacked, **hub
        )
    vars(model.config).pop("quantization_config", None)
    if lacking := sorted(report["missing_keys"]):  # transformers has made them up
        raise ValueError(f"{file} lacks the tensor {lacking[0]}")
    return model, AutoTokenizer.from_pretrained(name, **hub)
