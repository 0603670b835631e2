"""Encodes and decodes one chunk as one safetensors file. docs/disk-format.md describes the format."""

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
_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header


class Damaged(Exception):
    """Raised for bytes that are not a valid chunk file."""


class NewerFormat(Exception):
    """Raised for a file that a later release has written."""


class Header(NamedTuple):
    """Holds all of a chunk file but its KV."""

    model: bytes  # the model's identity hash
    root: bytes
    parent: bytes  # the parent's prefix hash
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
        """Return the chunk that it describes, which is not yet in any index."""
        name = prefix_hash(self.parent, self.tokens)
        return Chunk(name, self.tokens, self.start, root=self.root, provenance=self.provenance)

    def serves(self, chunk: Chunk) -> bool:
        """Return whether its KV can stand for a chunk's.

        Another engine may have computed the same tokens at another position, or less exactly.
        """
        return self.start == chunk.start and self.provenance <= chunk.provenance


def _checksum(description: str, tokens: NDArray[Any]) -> str:
    return str(zlib.crc32(tokens.data, zlib.crc32(description.encode())))


def encode(header: Header, kv: NDArray[np.uint8]) -> bytes:
    """Return the bytes of a chunk's file."""
    fields = {  # these names are part of the format
        "model": header.model.hex(),
        "root": header.root.hex(),
        "parent": header.parent.hex(),
        "start": header.start,
        "provenance": header.provenance,
        "whole": header.unquantised_tokens,
        "kv_crc32": zlib.crc32(kv.data),
    }
    description = json.dumps(fields)
    tokens = np.array(header.tokens, dtype="<i4")
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "chunk": description,
        "crc32": _checksum(description, tokens),
    }
    return safetensors.numpy.save({"tokens": tokens, "kv": kv}, metadata)


@contextlib.contextmanager
def _errors_as_damage() -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Damaged(str(error)) from error


def _check_version(metadata: dict[str, str]) -> None:
    if metadata["format"] == FORMAT and int(metadata["version"]) > VERSION:
        raise NewerFormat(f"it has format version {metadata['version']}, and this release reads {VERSION}")


def _parse_header(metadata: dict[str, str], tokens: NDArray[Any], kv: NDArray[Any] | None) -> Header:
    """Verify the checksums, and return the header."""
    is_this_format = (metadata["format"], int(metadata["version"]), tokens.dtype) == (FORMAT, VERSION, np.int32)
    if not is_this_format or metadata["crc32"] != _checksum(metadata["chunk"], tokens):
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
    with _errors_as_damage(), safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
        _check_version(metadata)
        kv = file.get_tensor("kv") if with_kv else None
        return _parse_header(metadata, file.get_tensor("tokens"), kv), kv


def decode(data: bytes) -> tuple[Header, NDArray[np.uint8]]:
    """Decode a file's bytes, or raise Damaged or NewerFormat."""
    with _errors_as_damage():
        tensors = safetensors.numpy.load(data)  # which checks the header, but leaves out its metadata
        length = int.from_bytes(data[:_LENGTH_BYTES], "little")
        metadata = json.loads(data[_LENGTH_BYTES : _LENGTH_BYTES + length])["__metadata__"]
        _check_version(metadata)
        return _parse_header(metadata, tensors["tokens"], tensors["kv"]), tensors["kv"]
