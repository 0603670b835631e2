"""One chunk as one safetensors file. docs/disk-format.md describes it."""

from __future__ import annotations

import contextlib
import json
import stat
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from kvboost_triton.batch import Tokens
from kvboost_triton.cache.chunk import Chunk, Provenance, prefix_hash

FORMAT = "kvboost-triton chunk"
VERSION = 1


class Damaged(Exception):
    """Not a sound chunk file."""


class NewerFormat(Exception):
    """Written by a later release."""


class Header(NamedTuple):
    model: bytes  # its identity
    root: bytes
    parent: bytes  # its prefix hash
    start: int
    provenance: Provenance
    unquantised_tokens: int
    tokens: Tokens

    @classmethod
    def of(cls, model: bytes, chunk: Chunk, unquantised_tokens: int) -> Header:
        assert chunk.parent
        return cls(
            model, chunk.root, chunk.parent.prefix_hash, chunk.start, chunk.provenance, unquantised_tokens, chunk.tokens
        )

    def chunk(self) -> Chunk:
        """The chunk that it describes, not yet in any index."""
        name = prefix_hash(self.parent, self.tokens)
        return Chunk(name, self.tokens, self.start, root=self.root, provenance=self.provenance)

    def serves(self, chunk: Chunk) -> bool:
        """Whether it can stand for a chunk. Another engine may have stored the text from elsewhere, or less exactly."""
        return self.start == chunk.start and self.provenance <= chunk.provenance


def _checksum(description: str, tokens: NDArray[Any]) -> str:
    return str(zlib.crc32(tokens.data, zlib.crc32(description.encode())))


def encode(header: Header, kv: NDArray[np.uint8]) -> bytes:
    fields = {name: value.hex() if isinstance(value, bytes) else value for name, value in header._asdict().items()}
    fields["whole"] = fields.pop("unquantised_tokens")  # its name in format 1
    tokens = np.array(fields.pop("tokens"), dtype="<i4")
    description = json.dumps({**fields, "kv_crc32": zlib.crc32(kv.data)})
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "chunk": description,
        "crc32": _checksum(description, tokens),
    }
    return safetensors.numpy.save({"tokens": tokens, "kv": kv}, metadata)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged(str(error)) from error


def _check_version(metadata: dict[str, str]) -> None:
    if metadata["format"] == FORMAT and int(metadata["version"]) > VERSION:
        raise NewerFormat(f"it has format version {metadata['version']}, and this release reads {VERSION}")


def _header(metadata: dict[str, str], tokens: NDArray[Any], kv: NDArray[Any] | None) -> Header:
    sound = (metadata["format"], int(metadata["version"]), tokens.dtype) == (FORMAT, VERSION, np.int32)
    if not sound or metadata["crc32"] != _checksum(metadata["chunk"], tokens):
        raise Damaged("its header fails its checksum")
    fields = json.loads(metadata["chunk"])
    if kv is not None and (kv.dtype != np.uint8 or zlib.crc32(kv.data) != fields["kv_crc32"]):
        raise Damaged("its KV fails its checksum")
    model, root, parent = (bytes.fromhex(fields[name]) for name in ("model", "root", "parent"))
    provenance = Provenance(fields["provenance"])
    ids = array("i", tokens.tobytes())
    return Header(model, root, parent, int(fields["start"]), provenance, int(fields["whole"]), ids)


def read(path: Path, *, with_kv: bool) -> tuple[Header, NDArray[np.uint8] | None]:
    """Read a file, or raise OSError, Damaged or NewerFormat. The KV is checked only when it is read."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise OSError("it is a link or no plain file, and the cache follows no link")
    with _reading(), safetensors.safe_open(path, "numpy") as file:
        _check_version(metadata := file.metadata())
        kv = file.get_tensor("kv") if with_kv else None
        return _header(metadata, file.get_tensor("tokens"), kv), kv


def decode(data: bytes) -> tuple[Header, NDArray[np.uint8]]:
    """Like `read`, from a file's bytes."""
    with _reading():
        tensors = safetensors.numpy.load(data)  # which checks the header, but leaves out its metadata
        _check_version(metadata := json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"])
        return _header(metadata, tensors["tokens"], tensors["kv"]), tensors["kv"]
