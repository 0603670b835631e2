"""What each lane computes, as C. One small function is generated for each opcode, and serves every kernel."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from tests.simulator.ptx.errors import Unsupported
from tests.simulator.ptx.parse import bits_of

_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|([su]16|f16|bf16|f32|e4m3|e5m2)(x2)?|f64|tf32")
_MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_FUNCTIONS = {  # and the error of the approximate form, in ulps
    "rcp": ("1 / {}", 1),
    "sqrt": ("sqrt({})", 1),
    "rsqrt": ("1 / sqrt({})", 2),
    "ex2": ("exp2f({})", 2),
    "lg2": ("log2f({})", 2),
    "sin": ("sin({})", 8),
    "cos": ("cos({})", 8),
    "tanh": ("tanh({})", 4096),
}


class Formula(NamedTuple):
    outputs: list[str]  # types
    inputs: list[str]  # which the expressions call a, b, c and e
    expressions: list[str]
    rounding: str | None = None


class Opcode:
    """An opcode's parts. Each modifier must be taken by what models it."""

    def __init__(self, text: str) -> None:
        self.name, *parts = text.split(".")
        self.types = [part for part in parts if _TYPE.fullmatch(part)]
        self.rest = [part for part in parts if not _TYPE.fullmatch(part)]

    def take(self, *names: str) -> str | None:
        if found := next((part for part in self.rest if part in names), None):
            self.rest.remove(found)
        return found

    def need(self, *names: str) -> str:
        if found := self.take(*names):
            return found
        raise Unsupported(f"none of {', '.join(names)}")

    def ignore(self, pattern: str) -> None:
        self.rest = [part for part in self.rest if not re.fullmatch(pattern, part)]

    def finish(self) -> None:
        if self.rest:
            raise Unsupported(f"the modifier .{self.rest[0]}")


def _is_float(kind: str) -> bool:
    return not re.fullmatch(r"pred|[bsu]\d+", kind)


def _c_type(kind: str) -> str:
    return f"{'s' if kind[0] == 's' else 'u'}{max(8, bits_of(kind))}"


def _value(kind: str, bits: str, flushes: object) -> str:
    return f"{kind}(flush_{kind}({bits}))" if flushes and kind != "f64" else f"{kind}({bits})"


def _bits(kind: str, value: str, flushes: object) -> str:
    return f"flush_{kind}(to_{kind}({value}))" if flushes and kind != "f64" else f"to_{kind}({value})"


def _limited(op: Opcode, value: str) -> str:
    if op.take("sat"):
        return f"least(most({value}, 0), 1)"
    return f"({{ float v = {value}; v != v ? v : most(v, 0); }})" if op.take("relu") else value


def _comparison(op: Opcode, kind: str, a: str, b: str) -> str:
    if not _is_float(kind):
        return f"{a} {(_RELATIONS | _UNSIGNED)[op.need(*_RELATIONS, *_UNSIGNED)]} {b}"
    a, b = (_value(kind, x, flushes) for flushes in [op.take("ftz")] for x in (a, b))
    unordered = f"({a} != {a} | {b} != {b})"
    how = op.need(*_RELATIONS, *(f"{r}u" for r in _RELATIONS), "num", "nan")
    if how in ("num", "nan"):
        return unordered if how == "nan" else f"!{unordered}"
    return f"({a} {_RELATIONS[how[:2]]} {b}) {'|' if len(how) == 3 else '& !'} {unordered}"


def _set(op: Opcode) -> Formula:
    kind = op.types[-1]
    if kind.endswith("x2"):
        halves = [Opcode(".".join(["setp", *op.rest])) for _ in range(2)]
        low, high = (
            _comparison(half, kind[:-2], f"(a >> {at})", f"(b >> {at})")
            for half, at in zip(halves, (0, 16), strict=False)
        )
        op.rest = halves[0].rest
    else:
        high = f"!({(low := _comparison(op, kind, 'a', 'b'))})"
    inputs = [kind, kind]
    if logic := op.take(*_LOGIC):
        inputs, low, high = [*inputs, "pred"], *(f"({x}) {_LOGIC[logic]} c" for x in (low, high))
    if op.name == "setp":
        return Formula(["pred", "pred"], inputs, [low, high])
    if kind.endswith("x2") or op.types[0] not in ("u32", "s32", "f32"):
        raise Unsupported("this form of set")
    return Formula(op.types[:1], inputs, [f"({low}) ? {'0x3F800000' if op.types[0] == 'f32' else '~0u'} : 0"])


def _convert(op: Opcode) -> Formula:
    to, source = op.types
    if not _is_float(source):
        if not _is_float(to):
            low, high = _range(to)
            return Formula([to], [source], [f"MIN(MAX((s128)a, {low}), {high})" if op.take("sat") else "a"])
        rounding = _MODES.get(op.need("rn", *_MODES if to in ("f32", "f64") else ()))
        value = "a" if to in ("f32", "f64") else "odd(a, 0)"
        return Formula([to], [source], [f"to_{to}({value})"], rounding)
    flushes = op.take("ftz")
    whole = op.take(*_TO_WHOLE)
    one = source.removesuffix("x2")
    many = to.removesuffix("x2")
    if to == "tf32":
        half = "0x1000" if op.need("rna", "rn") == "rna" else "0xFFF + (a >> 13 & 1)"
        return Formula([to], [source], [f"f32(a) != f32(a) ? 0x7FFFE000 : (a + {half}) & ~0x1FFFu"])
    names = ["a", f"a >> {bits_of(one)}"] if one != source else ["b", "a"] if many != to else ["a"]
    values = [_value(one, name, flushes and one == "f32") for name in names]
    values = [f"{_TO_WHOLE[whole]}({value})" for value in values] if whole else values
    if not _is_float(to):
        op.take("sat")
        (low, high) = _range(to)
        v = values[0]
        nan = f"1ull << {bits_of(to) - 1}" if 64 in (bits_of(to), bits_of(source)) else "0"
        return Formula(
            [to], [source], [f"{v} != {v} ? {nan} : {v} <= {low} ? {low} : {v} >= {high} ? {high} : ({to}){v}"]
        )
    mode = op.take("rn", *_MODES if many == "f32" or (many, one) == ("f16", "f32") else ["rz"] * (many == "bf16"))
    if many[0] == "e":
        op.need("satfinite")
    if one == "f64" and bits_of(many) < 32:
        values = [f"odd({value}, 0)" for value in values]
    if many == "bf16" and mode == "rz":
        values = [f"f32(to_f32({value}) & ~0xFFFFu)" for value in values]
    limited = _limited(op, "@")
    parts = [_bits(many, limited.replace("@", value), flushes and many == "f32") for value in values]
    joined = " | ".join(f"(u{max(32, bits_of(to))}){part} << {i * bits_of(many)}" for i, part in enumerate(parts))
    return Formula([to], [source] * (2 if "b" in names else 1), [joined], _MODES.get(mode or ""))


def _range(kind: str) -> tuple[str, str]:
    bits = bits_of(kind)
    return (
        (f"(-{2 ** (bits - 1) - 1}ll - 1)", f"{2 ** (bits - 1) - 1}ll")
        if kind[0] == "s"
        else ("0", f"{2**bits - 1}ull")
    )


def _float(op: Opcode, count: int) -> Formula:
    kind = op.types[0]
    name = op.name
    flushes = op.take("ftz")
    one = kind.removesuffix("x2")
    rough = op.take("approx", "full") if name in (*_FUNCTIONS, "div") else None
    mode = op.take("rn", *_MODES if one in ("f32", "f64") else ())
    inputs = [op.types[-1]] * (count - 1) + [kind]  # from sm_100 on, all but an fp32 sum's last may be halves
    a, b, c = (
        _value(given.removesuffix("x2"), f"@{x}", flushes)
        for given, x in zip([*inputs, kind, kind], "abc", strict=False)
    )
    if name in _SIGNS:
        value = f"{a} {_SIGNS[name]} {b}"
    elif name in ("fma", "mad"):
        value = f"{({'f32': 'fmaf', 'f64': 'fma'}).get(one, 'fma_odd')}({a}, {b}, {c})"
    elif name == "div":
        value = f"divide(noise, {a}, {b}, {int(rough == 'full')})" if rough else f"{a} / {b}"
    elif name in ("min", "max"):
        pick = "least" if name == "min" else "most"
        keeps_nan = op.take("NaN")
        if op.take("xorsign") and op.need("abs"):
            value = f"copysign({pick}(fabs({a}), fabs({b})), copysign(1, {a}) * copysign(1, {b}))"
        else:
            value = f"{pick}({pick}({a}, {b}), {c})" if count == 3 else f"{pick}({a}, {b})"
        if keeps_nan:
            value = f"({' | '.join(f'{x} != {x}' for x in (a, b, c)[:count])} ? NAN : {value})"
    elif name in ("abs", "neg", "copysign"):
        value = {"abs": f"fabs({a})", "neg": f"-{a}", "copysign": f"copysign({b}, {a})"}[name]
    elif name in _FUNCTIONS:
        value = _FUNCTIONS[name][0].format(a)
        value = f"rough(noise, {value}, {_FUNCTIONS[name][1]})" if rough and one == "f32" else value
    else:
        raise Unsupported("an unknown instruction")
    result = _bits(one, _limited(op, value), flushes)
    bits = bits_of(one)
    if one != kind:
        high = re.sub(r"@(\w)", rf"\1 >> {bits}", result)
        result = f"{result} | (u{2 * bits}){high} << {bits}"
    return Formula([kind], inputs, [result.replace("@", "")], _MODES.get(mode or ""))


def _integer(op: Opcode, count: int) -> Formula:
    kind = op.types[0]
    name = op.name
    bits = bits_of(kind)
    signed = kind[0] == "s"
    double = f"{'s' if signed else 'u'}{2 * bits}"
    unsigned = f"u{max(bits, 32)}"
    inputs = [kind] * count
    if name in ("add", "sub", "mul", "mad", "addc", "subc", "madc"):
        part = op.need("lo", "hi", "wide") if name[0] == "m" else None
        carries = op.take("cc")
        product = f"({double})a * b" + f" >> {bits}" * (part == "hi")
        if part == "wide":
            return Formula([double], [kind, kind, double][:count], [product + " + c" * (name == "mad")])
        product = f"({unsigned})a * b" if part == "lo" else product
        terms = ([product, "c"] if name != "mul" else [product]) if part else ["a", "b"]
        terms += ["ce"[bool(part)]] * (len(name) == 4)  # the carry, which the lowering adds as an operand
        total = (" - " if name[0] == "s" else " + ").join(f"{'(u128)' * bool(carries)}(u{bits})({x})" for x in terms)
        return Formula(
            [kind, "pred"][: 1 + bool(carries)], inputs, [total, f"({total}) >> {bits}"][: 1 + bool(carries)]
        )
    if name in ("popc", "clz", "bfind"):
        a = f"(u64)(u{bits})({'a < 0 ? ~a : a' if signed else 'a'})"
        top = f"63 - __builtin_clzll({a})"
        found = f"{bits - 1} - ({top})" if name == "clz" or op.take("shiftamt") else top
        result = f"__builtin_popcountll({a})" if name == "popc" else f"{a} ? {found} : {bits if name == 'clz' else -1}"
        return Formula(["u32"], inputs, [result])
    if name == "shf":
        by = "MIN(c, 32)" if op.need("clamp", "wrap") == "clamp" else "(c & 31)"
        return Formula(
            [kind], inputs, [f"((u64)b << 32 | a) {f'<< {by} >> 32' if op.need('l', 'r') == 'l' else f'>> {by}'}"]
        )
    counts = {"shl": 1, "shr": 1, "bfe": 2, "bfi": 2}.get(name, 0)
    expressions = {
        **{logic: f"a {sign} b" for logic, sign in _LOGIC.items()},
        "not": "~a",
        "cnot": "!a",
        "neg": "-a",
        "abs": "a < 0 ? -a : a",
        "min": "MIN(a, b)",
        "max": "MAX(a, b)",
        "div": "b == 0 ? -1 : b == -1 ? -a : a / b" if signed else "b ? a / b : -1",
        "rem": "b == 0 ? -1 : b == -1 ? 0 : a % b" if signed else "b ? a % b : -1",
        "shl": f"b >= {bits} ? 0 : ({unsigned})a << b",
        "shr": f"a >> MIN(b, {bits - 1})" if signed else f"b >= {bits} ? 0 : a >> b",
        "bfe": f"extract(a, b & 255, c & 255, {bits}, {int(signed)})",
        "bfi": "insert(a, b, c & 255, e & 255)",
        "brev": f"reverse(a, {bits})",
        "prmt": "permute(a, b, c)",
        "lop3": "lookup(a, b, c, e)",
    }
    if name not in expressions:
        raise Unsupported("an unknown instruction")
    return Formula([kind], inputs[: count - counts] + ["u32"] * counts, [expressions[name]])


@functools.cache
def formula(opcode: str, count: int) -> Formula:
    """For an instruction with so many inputs. `pack` and `unpack` stand for the two forms of mov with a vector."""
    op = Opcode(opcode)
    if not op.types:
        raise Unsupported("an unknown instruction")
    kind = op.types[0]
    is_mixed = re.fullmatch(r"(add|sub|fma)(\.\w+)*\.f32\.b?f16", opcode)
    if len(op.types) != (2 if is_mixed or op.name in ("cvt", "set", "unpack") else 1):
        raise Unsupported("these types")
    if op.name == "pack":
        bits = bits_of(kind) // count
        result = Formula(
            [kind], [f"b{bits}"] * count, [" | ".join(f"(u64){x} << {i * bits}" for i, x in enumerate("abce"[:count]))]
        )
    elif op.name == "unpack":
        bits = bits_of(op.types[1])
        parts = bits_of(kind) // bits
        result = Formula(op.types[1:] * parts, [kind], [f"a >> {i * bits}" for i in range(parts)])
    elif op.name == "mov" or (op.name == "cvta" and op.need("global", "local")):
        op.take("to")
        result = Formula([kind], [kind], ["a"])
    elif op.name == "selp":
        result = Formula([kind], [kind, kind, "pred"], ["c ? a : b"])
    elif op.name in ("setp", "set"):
        result = _set(op)
    elif kind in ("s16x2", "u16x2") and op.name in ("add", "min", "max"):
        half = {"add": "({0}) + ({1})", "min": "MIN({0}, {1})", "max": "MAX({0}, {1})"}[op.name]
        low, high = (half.format(*(f"({kind[:3]})({x} >> {at})" for x in "ab")) for at in (0, 16))
        result = Formula(["b32"], ["b32"] * 2, [f"(u16)({low}) | (u32)({high}) << 16"])
    elif op.name == "cvt":
        result = _convert(op)
    else:
        result = (_float if _is_float(kind) else _integer)(op, count)
    op.finish()
    if len(result.inputs) != count:
        raise Unsupported(f"{count} inputs")
    return result


def _read(kind: str, row: str) -> str:
    return f"WIDE({row}, l)" if bits_of(kind) == 64 else f"{row}[l] & 1" if kind == "pred" else f"{row}[l]"


@functools.cache
def function(opcode: str, count: int, results: int) -> str:
    """The body of an operation whose rows are its first `results` outputs, and then its inputs."""
    outputs, inputs, expressions, rounding = formula(opcode, count)
    lines = ["u32 noise = w->noise;", *(f"const u32 *in{i} = ROW({results + i});" for i in range(count))]
    lines += [f"u32 out[{results}][64];", f"fesetround({rounding});" if rounding else "", "EACH(l) {"]
    lines += [
        f"{_c_type(kind)} {name} = {_read(kind, f'in{i}')};"
        for i, (name, kind) in enumerate(zip("abce", inputs, strict=False))
    ]
    stores = []
    for i, (kind, expression) in enumerate(zip(outputs[:results], expressions, strict=False)):
        lines.append(f"{_c_type(kind)} d{i} = ({expression}){' & 1' * (kind == 'pred')}; out[{i}][l] = d{i};")
        stores.append(f"commit(ROW({i}), out[{i}], lanes);")
        if bits_of(kind) == 64:
            lines.append(f"out[{i}][32 + l] = d{i} >> 32;")
            stores.append(f"commit(ROW({i}) + 32, out[{i}] + 32, lanes);")
    return "\n".join([*lines, "}", *stores, "fesetround(FE_TONEAREST);" if rounding else ""])


def atomic(name: str, kind: str) -> str:
    """The body of an atomic operation, whose rows are the address, the result and its one or two inputs."""
    new = {"exch": "b", "cas": "a == b ? c : a", "inc": "a >= b ? 0 : a + 1", "dec": "a == 0 || a > b ? b : a - 1"}.get(
        name
    )
    new = new or formula(f"{name}{'.ftz' * (kind == 'f32')}.{kind}", 2).expressions[0]
    word = _c_type(kind)
    high = "ROW(1)[32 + l] = a >> 32;" * (bits_of(kind) == 64)
    inputs = f"b = {_read(kind, 'ROW(2)')}" + f", c = {_read(kind, 'ROW(3)')}" * (name == "cas")
    old = f"{word} *at = (void *)w->atomic(w, op, l), a = *at"
    return f"ACTIVE(l) {{ {old}, {inputs}; *at = {new}; ROW(1)[l] = a; {high} }}"
