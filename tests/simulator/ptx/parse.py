"""Reads a PTX module with one entry, and gives each register and constant its rows."""

from __future__ import annotations

import re
import struct
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from tests.simulator.ptx.errors import Unsupported

SHARED_BASE = 1024  # this and the next are as in machine.c
FIXED_ROWS = 14
_AXES = {"tid": 0, "ntid": 3, "ctaid": 6, "nctaid": 9}
_SPECIAL = {f"%{name}.{axis}": row + i for name, row in _AXES.items() for i, axis in enumerate("xyz")}
_SPECIAL |= {"%laneid": 12, "%warpid": 13}
_PIECE = re.compile(r"\s*(?:([{}])|\.loc\s+([^\n]*)|([$\w]+):(?!:)|(?:@(!?)(\S+)\s+)?([^\s;{]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"^(?:\.\w+ )?\.(global|const|shared) +(?:\.align (\d+) +)?\.([bus])(\d+) +([$\w]+)(?:\[(\d*)\])?(?: = ([^;]*))?;",
    re.M,
)


class Param(NamedTuple):
    name: str
    type: str
    offset: int
    size: int


class Register(NamedTuple):
    row: int
    bits: int


class Statement(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    negated: bool
    scopes: tuple[int, ...]
    source: str  # file:line

    def __str__(self) -> str:
        return f"`{self.opcode} {', '.join(self.operands)}` ({self.source})"


def bits_of(kind: str) -> int:
    if found := re.fullmatch(r"(?:[bsuf]|bf|tf)(\d+)(x2)?|e\dm\d(x2)?", kind):
        return int(found[1] or 8) * (2 if found[2] or found[3] else 1)
    if kind == "pred":
        return 1
    raise Unsupported(f"the type .{kind}")


def elements(operand: str) -> list[str]:
    return [part.strip() for part in operand.strip("{}").split(",")]


class Module:
    def __init__(self, text: str) -> None:
        self._files = {n: PurePath(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
        text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text)
        entries = list(re.finditer(r"\.entry\s+([$\w]+)\s*\(([^)]*)\)([^{]*)", text))
        if len(entries) != 1:
            raise Unsupported(f"a module with {len(entries)} entries")
        self.name, params, directives = entries[0].groups()
        self.threads = int(found[1]) if (found := re.search(r"\.reqntid\s+(\d+)", directives)) else None
        self.rows = FIXED_ROWS
        self.static_shared = 0
        self.local_bytes = 0
        self.params: list[Param] = []
        self.statements: list[Statement] = []
        self.labels: dict[tuple[int, str], int] = {}
        self.buffers: list[np.ndarray] = []
        self.constants: dict[int, int] = {}
        self._symbols: dict[str, int] = {}
        self._declared: dict[tuple[int, str], int] = {}
        self._registers = {(0, name): Register(row, 32) for name, row in _SPECIAL.items()}
        self._read_variables(text[: entries[0].start()])
        self._read_params(params)
        self._read_body(text, entries[0].end())

    def _read_variables(self, text: str) -> None:
        variables = _VARIABLE.findall(text)
        for space, alignment, _, bits, name, count, values in sorted(variables, key=lambda found: not found[5]):
            if space == "shared":
                self.static_shared += -self.static_shared % int(alignment or 1)
                self._symbols[name] = SHARED_BASE + self.static_shared
                self.static_shared += int(count or 0) * int(bits) // 8
            else:
                buffer: np.ndarray = np.zeros(int(count or 1), f"u{int(bits) // 8}")
                self.buffers.append(buffer)
                numbers = [int(value, 0) % 2 ** int(bits) for value in elements(values) if value]
                buffer[: len(numbers)] = numbers
                self._symbols[name] = buffer.ctypes.data

    def _read_params(self, text: str) -> None:
        offset = 0
        for declaration in filter(str.strip, text.split(",")):
            if not (found := re.search(r"\.([bsuf]\d+)\s.*?([$\w]+)(?:\[(\d+)\])?\s*$", declaration)):
                raise Unsupported(f"the parameter `{declaration.strip()}`")
            size = bits_of(found[1]) // 8 * int(found[3] or 1)
            offset += -offset % 16
            self.params.append(Param(found[2], found[1], offset, size))
            self._symbols[found[2]] = offset
            offset += size

    def _read_body(self, text: str, at: int) -> None:
        scopes: tuple[int, ...] = (0,)
        opened = 0
        source = "?"
        while piece := _PIECE.match(text, at):
            at = piece.end()
            (brace, location, label, negated, guard, opcode, rest) = piece.groups()
            if brace == "{":
                scopes = (opened := opened + 1, *scopes)
            elif brace:
                if (scopes := scopes[1:]) == (0,):
                    self.statements.append(Statement("ret", [], None, False, scopes, source))
                    return
            elif location:
                places = [(self._files.get(n), line) for n, line in re.findall(r"(?:^|_at )(\d+)\s+(\d+)", location)]
                source = "{}:{}".format(*places[-1 if places[0][0] == "standard.py" else 0])
            elif label:
                self.labels[scopes[0], label] = len(self.statements)
            elif opcode.startswith(".reg"):
                kind, names = (opcode[4:] + " " + rest).split(None, 1)
                for name in elements(names):
                    self._declared[scopes[0], re.sub(r"<\d+>", "<", name)] = bits_of(kind[1:])
            elif opcode == ".local" and (depot := re.search(r"\.b8\s+(\w+)\[(\d+)\]", rest)) and not self.local_bytes:
                self._symbols[depot[1]] = 0
                self.local_bytes = -(-int(depot[2]) // 16) * 16
            elif opcode != ".pragma":
                operands = [operand.strip() for operand in _OPERAND.findall(rest)]
                self.statements.append(Statement(opcode, operands, guard, bool(negated), scopes, source))
        raise Unsupported(f"cannot read `{text[at : at + 80].strip()}`")

    def fresh(self, bits: int) -> Register:
        self.rows += (rows := 2 if bits == 64 else 1)
        return Register(self.rows - rows, bits)

    def constant(self, value: int) -> Register:
        return Register(self.constants.setdefault(value % 2**64, -2 * len(self.constants) - 2), 0)

    def operand(self, name: str, scopes: tuple[int, ...], kind: str = "b64") -> Register:
        """A register, a symbol's address or a literal of that type."""
        for scope in scopes:
            if found := self._registers.get((scope, name)):
                return found
            if bits := self._declared.get((scope, name)) or self._declared.get(
                (scope, name.rstrip("0123456789") + "<")
            ):
                return self._registers.setdefault((scope, name), self.fresh(bits))
        if name == "_":
            return self._registers.setdefault((0, name), Register(self.fresh(64).row, 0))
        return self.constant(self._symbols[name] if name in self._symbols else _literal(name, kind))


def _literal(text: str, kind: str) -> int:
    if re.fullmatch(r"-?(0[xX][\da-fA-F]+|0b[01]+|[1-9]\d*|0)U?", text):
        if (number := int(text.rstrip("U"), 0)) and kind in ("f32", "f64"):
            raise Unsupported(f"the integer {text} as a float")
        return number
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        if kind != ("f64" if len(text) == 10 else "f32"):
            return int(text[2:], 16)
        value = struct.unpack(">f" if len(text) == 10 else ">d", bytes.fromhex(text[2:]))[0]
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text) and kind in ("f32", "f64"):
        value = float(text)
    else:
        raise Unsupported(f"the operand `{text}`")
    return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", value), "little")
