"""Turns statements into the machine's operations."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.simulator.ptx import arithmetic
from tests.simulator.ptx.arithmetic import Opcode
from tests.simulator.ptx.errors import Unsupported
from tests.simulator.ptx.parse import Module, Register, Statement, bits_of, elements

PLAIN, TOGETHER, BRANCH, BARRIER, EXIT = range(5)
SPACES = {"global": 0, "const": 0, "shared": 1, "shared::cta": 1, "local": 2, "param": 3}
ELEMENTS = ["f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8"]
REDUCTIONS = ["add", "min.u32", "max.u32", "min.s32", "max.s32", "and", "or", "xor", "ballot", "min.f32", "max.f32"]
TENSOR_SHAPES = ["32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"]
_HINTS = r"weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|c[agsv]|lu|w[bt]|L1::\w+|L2::(\d+B|cache_hint)"


@dataclass
class Operation:
    code: str = ""  # the name of a function of machine.c, or the body of one to generate
    rows: list[Register] = field(default_factory=list)
    flow: int = PLAIN
    offset: int = 0
    space: int = 0
    size: int = 0
    count: int = 0
    mode: int = 0


class Lowering:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._carry = module.fresh(32)
        self.operations: list[Operation] = []
        self.statements: list[Statement] = []  # of each operation
        self.guards: list[int] = []
        starts = []
        for self._statement in module.statements:
            starts.append(len(self.operations))
            try:
                guard = self._one(self._statement.guard).row if self._statement.guard else 0
                for operation in self._lower(Opcode(self._statement.opcode), self._statement.operands):
                    self.operations.append(operation)
                    self.statements.append(self._statement)
                    self.guards.append(guard)
            except (Unsupported, ValueError, IndexError) as error:
                raise Unsupported(f"{module.name}: {self._statement}: {error}") from None
        for operation in self.operations:
            if operation.flow == BRANCH:
                operation.offset = starts[operation.offset]

    def _one(self, name: str, kind: str = "b64") -> Register:
        return self.module.operand(name, self._statement.scopes, kind)

    def _all(self, operand: str, kind: str = "b64") -> list[Register]:
        return [self._one(name, kind) for name in elements(operand)]

    def _address(self, operand: str) -> tuple[Register, int]:
        if not (found := re.fullmatch(r"\[\s*([^\s+]+)\s*(?:\+\s*(-?\w+))?\s*\]", operand)):
            raise Unsupported(f"the address {operand}")
        return self._one(found[1]), int(found[2] or "0", 0)

    def _access(self, op: Opcode, code: str, address: str, rows: list[Register], **fields: int) -> Operation:
        (base, offset) = self._address(address)
        space = SPACES[op.take(*SPACES) or "global"]
        if space == SPACES["global"] and base.bits not in (0, 64):
            raise Unsupported("a narrow address")
        op.ignore(_HINTS)
        return Operation(code, [base, *rows], offset=offset, space=space, **fields)

    def _compute(self, opcode: str, outputs: list[Register], inputs: list[str | Register]) -> Iterator[Operation]:
        formula = arithmetic.formula(opcode, len(inputs))
        rows = []
        for name, kind in zip(inputs, formula.inputs, strict=True):
            if isinstance(name, str) and name.startswith("!"):
                yield from self._compute("not.pred", [negated := self.module.fresh(1)], [name[1:]])
                name = negated
            rows.append(self._one(name, kind) if isinstance(name, str) else name)
        for row, kind in zip([*outputs, *rows], [*formula.outputs[: len(outputs)], *formula.inputs], strict=True):
            if bits_of(kind) == 64 and row.bits not in (0, 64):
                raise Unsupported("a register that is too narrow")
        yield Operation(arithmetic.function(opcode, len(inputs), len(outputs)), [*outputs, *rows])
        yield from self._widen(outputs[:1], formula.outputs[0])

    def _widen(self, rows: list[Register], kind: str) -> Iterator[Operation]:
        for row in rows:
            if row.bits == 64 and bits_of(kind) < 64:
                yield from self._compute("cvt.s64.s32" if kind[0] == "s" else "cvt.u64.u32", [row], [row])

    def _lower(self, op: Opcode, operands: list[str]) -> Iterator[Operation]:
        if special := getattr(self, f"_lower_{op.name}", None):
            yield from special(op, *operands)
            op.finish()
            return
        opcode = self._statement.opcode
        outputs = self._all(operands[0].replace("|", ","))
        inputs: list[str | Register] = [*operands[1:]]
        if op.name == "mov" and len(outputs) > 1:
            opcode = f"unpack.{op.types[0]}.b{bits_of(op.types[0]) // len(outputs)}"
        elif op.name == "mov" and operands[1].startswith("{"):
            opcode = f"pack.{op.types[0]}"
            inputs = [*elements(operands[1])]
        outputs += [self._carry] * ("cc" in op.rest)
        yield from self._compute(opcode, outputs, inputs + [self._carry] * (op.name in ("addc", "subc", "madc")))

    def _lower_ld(self, op: Opcode, to: str, address: str, *_policy: str) -> Iterator[Operation]:
        op.take(f"v{len(rows := self._all(to))}")
        kind = op.types[0]
        yield self._access(op, "load", address, rows, size=bits_of(kind) // 8, count=len(rows), mode=kind[0] == "s")
        yield from self._widen(rows, kind)

    def _lower_st(self, op: Opcode, address: str, values: str, *_policy: str) -> Iterator[Operation]:
        op.take(f"v{len(rows := self._all(values, op.types[0]))}")
        yield self._access(op, "store", address, rows, size=bits_of(op.types[0]) // 8, count=len(rows))

    def _lower_atom(self, op: Opcode, to: str, address: str, *values: str) -> Iterator[Operation]:
        kind = op.types[0]
        name = op.need("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
        op.ignore(r"noftz|v\d")
        inputs = [self._all(value, kind) for value in values[: 1 + (name == "cas")]]
        size = bits_of(kind) // 8
        results = self._all(to) * (len(inputs[0]) if to == "_" else 1)
        access = self._access(op, arithmetic.atomic(name, kind), address, [], size=size)
        for i, rows in enumerate(zip(results, *inputs, strict=True)):
            yield Operation(access.code, [*access.rows, *rows], PLAIN, access.offset + i * size, access.space, size)

    def _lower_red(self, op: Opcode, address: str, *values: str) -> Iterator[Operation]:
        return self._lower_atom(op, "_", address, *values)

    def _lower_createpolicy(self, op: Opcode, to: str, *_: str) -> Iterator[Operation]:
        op.ignore(r"fractional|L2::\w+")  # for a cache, and there is none
        return self._compute("mov.b64", [self._one(to)], ["0"])

    def _lower_cp(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.need("async")
        if op.take("commit_group"):
            yield Operation("copy_commit", flow=TOGETHER)
        elif wait := op.take("wait_group", "wait_all"):
            yield Operation("copy_wait", flow=TOGETHER, count=int(operands[0], 0) if wait == "wait_group" else -1)
        else:
            op.need("shared", "shared::cta")
            operands = operands[:-1] if "L2::cache_hint" in op.rest else operands
            (to, offset) = self._address(operands[0])
            read = self._one(operands[-1])
            if read.bits == 1:
                raise Unsupported("ignore-src")
            rows = [to, self.module.constant(offset), read]
            yield self._access(op, "copy_async", operands[1], rows, size=int(operands[2], 0))

    def _matrix(self, op: Opcode, code: str, address: str, values: str) -> Iterator[Operation]:
        rows = self._all(values)
        op.need(f"x{len(rows)}")
        op.ignore("sync|aligned|m8n8")
        if op.types != ["b16"] or not {"shared", "shared::cta"} & set(op.rest):
            raise Unsupported("a matrix that is not of .b16 in shared memory")
        yield self._access(op, code, address, rows, flow=TOGETHER, count=len(rows), mode=bool(op.take("trans")))

    def _lower_ldmatrix(self, op: Opcode, to: str, address: str) -> Iterator[Operation]:
        return self._matrix(op, "load_matrix", address, to)

    def _lower_stmatrix(self, op: Opcode, address: str, values: str) -> Iterator[Operation]:
        return self._matrix(op, "store_matrix", address, values)

    def _lower_movmatrix(self, op: Opcode, to: str, source: str) -> Iterator[Operation]:
        op.ignore("sync|aligned|m8n8|trans")
        yield Operation("move_matrix", [self._one(to), self._one(source)], TOGETHER)

    def _lower_mma(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        (d, a, b, c) = (self._all(x, op.types[0]) for x in operands)
        (sums, left, right, given) = op.types
        op.need(f"m16n8k{len(b) * 128 // bits_of(left)}")
        op.ignore("sync|aligned|row|col")
        if sums == "s32":
            op.need("satfinite")
        if sums != given or len(a) != 2 * len(b):
            raise Unsupported("this form of mma")
        types = ELEMENTS.index(left) + 8 * ELEMENTS.index(right)
        size = {"f32": 4, "f16": 2, "s32": 0}[sums]
        yield Operation("mma", [*d, *c, *a, *b], TOGETHER, size=size, count=len(b), mode=types)

    def _lower_wgmma(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.ignore("sync|aligned")
        if (form := op.need("mma_async", "fence", "commit_group", "wait_group")) != "mma_async":
            code = {"fence": "fence", "commit_group": "group_commit", "wait_group": "group_wait"}[form]
            yield Operation(code, flow=TOGETHER, count=int(operands[0], 0) if operands else 0)
            return
        (d, a, b, adds) = map(self._all, operands[:4])
        (sums, left, right) = op.types
        op.need(f"m64n{2 * len(d)}k{256 // bits_of(left)}")
        if sums == "f16" or set(operands[4:6]) - {"1"}:
            raise Unsupported("this form of wgmma")
        a_transposed, b_transposed = [0, 0, *map(int, operands[6:])][-2:]
        mode = (
            ELEMENTS.index(left)
            + 8 * ELEMENTS.index(right)
            + 64 * (len(a) > 1)
            + 128 * a_transposed
            + 256 * b_transposed
        )
        yield Operation("group_mma", [*d, *adds, *b, *a], TOGETHER, size=4 * (sums == "f32"), count=len(d), mode=mode)

    def _lower_tcgen05(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.ignore(r"sync|aligned|cta_group::1|x\d+|mbarrier::arrive::one")
        op.rest = [part.replace("::cluster", "::cta") for part in op.rest]  # a cluster is one block
        form = op.rest.pop(0)
        if form == "alloc":
            yield self._access(op, "tensor_allocate", operands[0], [self._one(operands[1])], flow=TOGETHER)
        elif form == "commit":
            op.need("shared::cta")
            yield self._in_shared(op, "tensor_commit", operands[0], [])
        elif form in ("ld", "st"):
            values, address, *gap = operands if form == "ld" else (operands[-1], *operands[:-1])
            (base, offset) = self._address(address)
            rows = self._all(values)
            mode = TENSOR_SHAPES.index(op.need(*TENSOR_SHAPES)) + 8 * (form == "st")
            size = int([*gap, "0"][0], 0)
            yield Operation("tensor_move", [base, *rows], TOGETHER, offset, size=size, count=len(rows), mode=mode)
        elif form == "mma":
            op.need("kind::f16", "kind::tf32")
            (d, offset) = self._address(operands[0])
            is_here = operands[1].startswith("[")
            a, past = self._address(operands[1] if is_here else f"[{operands[1]}]")
            b, shape, adds = map(self._one, operands[2:])
            yield Operation(
                "tensor_mma", [d, a, self.module.constant(past), b, shape, adds], PLAIN, offset, mode=is_here
            )
        elif re.fullmatch(r"dealloc|relinquish_alloc_permit|wait::(ld|st)|fence::\w+", form):
            yield Operation("fence")
        else:
            raise Unsupported("an unknown instruction")

    def _in_shared(self, op: Opcode, code: str, address: str, rows: list[Register], mode: int = 0) -> Operation:
        op.take("shared", "shared::cta")
        base, offset = self._address(address)
        return Operation(code, [base, *rows], offset=offset, space=SPACES["shared"], mode=mode)

    def _lower_mbarrier(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        form = op.need(*(changes := ["inval", "init", "arrive"]), "try_wait")
        if form == "try_wait" and op.need("parity"):
            yield self._in_shared(op, "mbarrier_wait", operands[1], [self._one(operands[0]), self._one(operands[2])])
        elif form != "arrive" or (operands[0], len(operands)) == ("_", 2):
            address, count = [*operands[form == "arrive" :], "0"][:2]
            yield self._in_shared(op, "mbarrier_set", address, [self._one(count)], changes.index(form))
        else:
            raise Unsupported("this form of arrive")

    def _lower_elect(self, op: Opcode, to: str, members: str) -> Iterator[Operation]:
        op.need("sync")
        yield Operation("elect", [*self._all(to.replace("|", ",")), self._one(members)], TOGETHER)

    def _lower_shfl(self, op: Opcode, to: str, *inputs: str) -> Iterator[Operation]:
        op.need("sync")
        modes = ["up", "down", "bfly", "idx"]
        names = [*[*to.split("|"), "_"][:2], *inputs]
        yield Operation(
            "shuffle", [self._one(name.strip()) for name in names], TOGETHER, mode=modes.index(op.need(*modes))
        )

    def _lower_redux(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.need("sync")
        name = op.need("add", "min", "max", "and", "or", "xor")
        mode = REDUCTIONS.index(f"{name}.{op.types[0]}" if name[0] == "m" else name)
        yield Operation("reduce", [self._one(name) for name in operands], TOGETHER, mode=mode)

    def _lower_vote(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.need("sync")
        mode = REDUCTIONS.index({"all": "and", "any": "or", "ballot": "ballot"}[op.need("all", "any", "ballot")])
        yield Operation("reduce", [self._one(name) for name in operands], TOGETHER, mode=mode)

    def _lower_bar(self, op: Opcode, *operands: str) -> Iterator[Operation]:
        op.need("sync")
        op.ignore("cta|aligned")
        if op.take("warp"):
            yield Operation("warp_barrier", [self._one(operands[0])], TOGETHER)
        elif operands == ("0",):
            yield Operation(flow=BARRIER)
        else:
            raise Unsupported("a barrier for a part of the block")

    def _lower_fence(self, op: Opcode) -> Iterator[Operation]:
        op.ignore("sc|acq_rel|cta|gl|gpu|sys|proxy|async|shared::cta")
        yield Operation("fence")

    def _lower_bra(self, op: Opcode, label: str) -> Iterator[Operation]:
        op.take("uni")
        targets = [self.module.labels.get((scope, label)) for scope in self._statement.scopes]
        if (target := next((at for at in targets if at is not None), None)) is None:
            raise Unsupported("no such label")
        yield Operation(flow=BRANCH, offset=target)

    def _lower_ret(self, op: Opcode) -> Iterator[Operation]:
        yield Operation(flow=EXIT)

    def _lower_trap(self, op: Opcode) -> Iterator[Operation]:
        yield Operation("trap")

    _lower_barrier = _lower_bar
    _lower_membar = _lower_fence
    _lower_exit = _lower_ret
