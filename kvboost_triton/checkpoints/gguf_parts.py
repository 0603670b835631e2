"""Finds a GGUF file in a folder or on the Hub, and reads one that is split into parts as if it were whole."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

_PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_DOWNLOAD_OPTIONS = "revision", "cache_dir", "token", "local_files_only"


class JoinedReader:
    """Offers what gguf's reader does: the keys, which only the first part has, and the tensors of all parts."""

    def __init__(self, parts: Mapping[Path, Any]) -> None:
        self.paths = list(parts)
        self.fields: Mapping[str, Any] = parts[self.paths[0]].fields
        self.tensors = [tensor for reader in parts.values() for tensor in reader.tensors]

    def get_field(self, key: str) -> Any:
        return self.fields.get(key)


def value_of(reader: Any, key: str, default: Any = None) -> Any:
    field = reader.get_field(key)
    return default if field is None else field.contents()


def read(name: str, hub: Mapping[str, Any]) -> JoinedReader:
    """Open `hub["gguf_file"]` in a folder or a repository. If it is any one of several parts, open them all."""
    file = Path(hub.get("subfolder", ""), hub["gguf_file"])
    named_path = _fetch(name, file, hub)
    named_reader = _open(named_path)
    count = value_of(named_reader, "split.count", 0)
    if count <= 1:  # llama-gguf-split leaves 0 in a file that it has merged
        return JoinedReader({named_path: named_reader})

    match = _PART_NAME.fullmatch(file.name)
    if not match or int(match["count"]) != count or not 1 <= int(match["number"]) <= count:
        raise ValueError(
            f"{named_path} is one of {count} parts, and the others are found by its name; "
            f"give all parts their names back, from NAME-00001-of-{count:05}.gguf on"
        )
    if not _is_local(name, file):  # a branch may move between two downloads, so ask for the snapshot's commit
        hub = {**hub, "revision": named_path.parents[len(file.parts) - 1].name}
    parts = {}
    for number in range(1, count + 1):
        part = file.with_name(f"{match['stem']}-{number:05}-of-{count:05}.gguf")
        try:
            path = named_path if part == file else _fetch(name, part, hub)
        except OSError as error:
            raise OSError(f"{file.name} is one of {count} parts, which must all be in one folder: {error}") from error
        parts[path] = named_reader if part == file else _open(path)
    _check_parts(parts)
    return JoinedReader(parts)


def _is_local(name: str, file: Path) -> bool:
    return Path(name).is_dir() or file.is_absolute()


def _fetch(name: str, file: Path, hub: Mapping[str, Any]) -> Path:
    if _is_local(name, file):
        if not Path(name, file).is_file():
            raise OSError(f"there is no file {Path(name, file)}")
        return Path(name, file)
    try:
        return Path(
            hf_hub_download(name, file.as_posix(), **{key: hub[key] for key in _DOWNLOAD_OPTIONS if key in hub})
        )
    except (OSError, ValueError) as error:
        raise OSError(
            f"there is no folder {Path(name).absolute()}, and {file} cannot be fetched from {name} on the Hub: {error}"
        ) from error


def _open(path: Path) -> Any:
    import gguf

    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, TypeError, OverflowError, struct.error) as error:
        raise ValueError(
            f"{path} cannot be read as a GGUF model ({error!s:.200}). If it is truncated or damaged, download it "
            "again; if it has a new block type, upgrade the gguf package"
        ) from error


def _check_parts(parts: Mapping[Path, Any]) -> None:
    """Refuse a part that does not belong with the others."""
    first_path, first_reader = next(iter(parts.items()))
    total = value_of(first_reader, "split.tensors.count")
    way_out = "download all parts again, from one place"
    holders: dict[str, Path] = {}
    for index, (path, reader) in enumerate(parts.items()):
        for key, expected in ("split.no", index), ("split.count", len(parts)), ("split.tensors.count", total):
            if (stated := value_of(reader, key)) != expected:
                raise ValueError(
                    f"{path} is not part {index + 1} of {first_path.name}: its {key} is {stated}, "
                    f"and should be {expected}; {way_out}"
                )
        for tensor in reader.tensors:
            if (holder := holders.setdefault(tensor.name, path)) != path:
                raise ValueError(f"{path} holds {tensor.name}, and so does {holder.name}; {way_out}")
    if total is not None and len(holders) != total:
        counts = ", ".join(f"{len(reader.tensors)} in {path.name}" for path, reader in parts.items())
        raise ValueError(f"the parts of {first_path} should hold {total} tensors, and there are {counts}; {way_out}")
