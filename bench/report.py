"""The report of `make card`, as Markdown and as JSON."""

from __future__ import annotations

import json
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.timing import Row
from kvboost_triton import device as devices
from kvboost_triton.cli import version

NAME = "card"


def machine(device: torch.device) -> dict[str, str]:
    """Describe the device, and the version of everything that a result depends on."""
    asked = {
        "driver": "nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0",
        "commit": "git describe --always --dirty",
    }
    answers = {name: subprocess.getstatusoutput(command) for name, command in asked.items()}
    return {
        "device": devices.describe(device),
        "host": f"{devices.describe(torch.device('cpu'))}, {platform.system()} {platform.release()}",
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "triton", "transformers", "numpy")},
        "CUDA": torch.version.cuda or "none",
        **{name: "unknown" if status else answer for name, (status, answer) in answers.items()},
    }


def cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _table(rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _note(part: dict[str, Any]) -> str:
    return part.get("skipped") or ", ".join(f"{count} {what}" for what, count in part.get("tests", {}).items())


def _blocks(setup: dict[str, str], parts: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield f"# kvboost-triton on {setup['device']}"
    yield "\n".join(f"- {name}: {value}" for name, value in setup.items())
    yield _table(
        [
            {"part": name, "outcome": part["outcome"], "seconds": part["seconds"], "note": _note(part)}
            for name, part in parts.items()
        ]
    )
    for name, part in parts.items():
        yield f"## {name}: {part['outcome']}"
        yield f"`python -m {part['command']}`"
        if part.get("rows"):
            yield from (part["title"], _table(part["rows"]))
        if skips := part.get("skips"):
            yield "Skipped:"
            yield "\n".join(f"- {why}: {', '.join(f'`{name}`' for name in names)}" for why, names in skips.items())
        for text in filter(None, ["\n".join(part.get("failures", ())), part.get("output")]):
            yield f"````text\n{text.strip()}\n````"


def earlier_parts(out: Path, setup: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Return the parts in the folder's report, if that is of the same set-up."""
    try:
        earlier = json.loads((out / f"{NAME}.json").read_text())
    except (FileNotFoundError, ValueError):
        return {}
    return earlier["parts"] if earlier.get("setup") == setup else {}


def write(out: Path, setup: dict[str, str], parts: dict[str, dict[str, Any]]) -> Path:
    (out / f"{NAME}.json").write_text(json.dumps({"setup": setup, "parts": parts}, indent=1) + "\n")
    path = out / f"{NAME}.md"
    path.write_text("\n\n".join(_blocks(setup, parts)) + "\n", encoding="utf-8")
    return path
