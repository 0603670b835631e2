"""Reads a checkpoint's `quantization_config`, and refuses by name what the engine cannot apply."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kvboost_triton.quantised import Encoding

SUPPORTED = (
    "the engine takes AWQ in 4 bits; GPTQ, AutoRound and compressed-tensors in 4 or 8; and FP8, int8, MXFP4 and NVFP4"
)
_DEFAULT_BLOCK = 128, 128
_DEFAULT_GROUP = 128
_NVFP4 = Encoding("fp4", 16)
_MXFP4 = Encoding("fp4", 32)
_MODELOPT = {
    "NVFP4": _NVFP4,
    "MXFP4": _MXFP4,
    "FP8": Encoding("fp8", None),
    "MXFP8": Encoding("fp8", 32),
    "W8A16": Encoding("int8", None),
    "MIXED_PRECISION": _NVFP4,
}
_MODELOPT_RESCALED = "AWQ", "SQ_PER_CHANNEL", "SVD", "SVDQUANT"  # these multiply the inputs by scales of their own
# Settings that change the output and that the tensors need not show, with what each asks for. A library writes its
# own into whichever format it exports, and some by layer, so they are looked for everywhere.
_NOT_APPLIED = {
    "rotation": "rotated weights",
    "rotation_config": "rotated weights",
    "rotation_configs": "rotated weights",
    "hadamard_config": "rotated weights",
    "spinquant_config": "rotated weights",
    "transform_config": "rotated or transformed weights",
    "adapter": "an adapter that corrects the quantisation",
    "moe_sparsity_config": "experts that are pruned by layer",
    "super_bits": "scales that are themselves quantised",
}
# Settings of which the engine reads only these values.
_READ_VALUES = {
    "pack_dtype": ("int32", "torch.int32"),
    "weight_scale_semantics": ("multiplier",),  # GPTQModel's "inverse" FP8 divides by a tensor of the usual name
    "expert_dtype": ("fp8",),
}
_BY_LAYER = "extra_config", "dynamic", "quantized_layers", "config_groups"


class Scheme(NamedTuple):
    """Holds the conventions that a checkpoint's tensors cannot show. Where the two disagree, the tensors count."""

    packing: str  # of a `qweight`: "gemm", "gemv", "gptq", or "gptq_v2", whose zeros are not one too small
    encoding: Encoding  # of most matrices
    skipped: tuple[str, ...] = ()  # patterns of those that are not quantised
    block: tuple[int, int] = _DEFAULT_BLOCK  # the outputs and inputs that share a scale, where scales are by block
    symmetric: bool = True  # whether compressed-tensors may have left zeros out
    ordered: bool = False  # whether it has activation order (GPTQ's desc_act)
    groups: tuple[int, ...] = ()  # every group size that the config names, for any layer

    def skips(self, name: str) -> bool:
        """Return whether a module is left unquantised. The checkpoint may have the text model under another prefix."""
        tail = name[max(0, name.find("layers.")) :]
        spellings = [
            prefix + tail for prefix in ("model.", "model.language_model.", "language_model.model.", "backbone.")
        ]
        return any(re.search(pattern, spelling) for pattern in self.skipped for spelling in spellings)


def refusal(what: str) -> ValueError:
    return ValueError(f"checkpoints with {what} are not supported: {SUPPORTED}")


def _patterns(names: Iterable[str] | None) -> tuple[str, ...]:
    return tuple(map(_pattern, names or ()))


def _pattern(name: str) -> str:
    """Return a regular expression for a config's entry: one after `re:` or `-:`, a glob, or a part of a name."""
    if name.startswith(("re:", "-:")):
        return name.partition(":")[2]
    if "*" in name:
        return fnmatch.translate(f"*{name}*")
    return rf"{re.escape(name)}\b"


def _sections(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a config, and each part of it that has settings for some or all of the layers."""
    yield settings
    parts = [settings.get(name) for name in ("quantization", "meta", "weights")]
    for name in _BY_LAYER:
        table = settings.get(name)
        if isinstance(table, Mapping):
            parts += table.values()
    for part in parts:
        if isinstance(part, Mapping):
            yield from _sections(part)


def _check_applied(section: Mapping[str, Any]) -> None:
    for name, what in _NOT_APPLIED.items():
        if section.get(name):
            raise refusal(f"{what} ({name})")
    for name, values in _READ_VALUES.items():
        if section.get(name) not in (None, *values):
            raise refusal(f"the {name} {section[name]!r}")


def _integers(bits: Any, group: Any, allowed: tuple[int, ...] = (4, 8)) -> Encoding:
    if bits not in allowed:
        raise refusal(f"{bits}-bit weights")
    return Encoding(f"int{bits}", group if group and group > 0 else None, "points")


def _awq(settings: Mapping[str, Any]) -> Scheme:
    version = settings.get("version") or settings.get("format") or settings.get("checkpoint_format")
    packing = str(version or "gemm").lower()
    if packing not in ("gemm", "gemv"):
        raise refusal(f"the AWQ version {packing!r}")
    if settings.get("backend") == "llm-awq":
        raise refusal("the AWQ version 'llm-awq'")
    bits = settings.get("bits", settings.get("w_bit", 4))
    group = settings.get("group_size", settings.get("q_group_size", _DEFAULT_GROUP))
    return Scheme(packing, _integers(bits, group, (4,)), _patterns(settings.get("modules_to_not_convert")))


def _gptq(settings: Mapping[str, Any], packing: str | None = None) -> Scheme:
    packing = packing or str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    if settings.get("is_marlin_format"):
        raise refusal("the GPTQ format 'marlin'")
    if packing not in ("gptq", "gptq_v2", "gemm"):
        raise refusal(f"the GPTQ format {packing!r}")
    skipped = [name for name in settings.get("dynamic") or () if name.startswith("-:")]
    skipped += [name for name, layer in (settings.get("extra_config") or {}).items() if layer.get("bits", 4) >= 16]
    skipped += settings.get("modules_to_not_convert") or ()
    encoding = _integers(settings.get("bits", 4), settings.get("group_size", _DEFAULT_GROUP))
    return Scheme(packing, encoding, _patterns(skipped), ordered=bool(settings.get("desc_act")))


def _auto_round(settings: Mapping[str, Any]) -> Scheme:
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto_round:auto_gptq")
    if not str(settings.get("data_type", "int")).startswith("int") or not re.search("gptq|awq|^auto_round$", packing):
        raise refusal(f"AutoRound's {settings.get('data_type', 'int')} weights, packed as {packing!r}")
    for name, layer in (settings.get("extra_config") or {}).items():
        if layer.get("bits", 4) < 16 and not str(layer.get("data_type") or "int").startswith("int"):
            raise refusal(f"AutoRound's {layer['data_type']} weights, as in {name},")
    if "awq" in packing:
        return _gptq(settings, "gemm")
    return _gptq(settings, "gptq" if re.search("gptq(?!model)", packing) else "gptq_v2")


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    groups = list((settings.get("config_groups") or {}).values())
    if not all(isinstance(section, Mapping) for section in groups):
        raise refusal("config_groups that only name a preset")
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal(f"the sparse format {sparsity!r}")
    quantises_something = bool(groups or settings.get("kv_cache_scheme"))
    groups = [section for section in groups if section.get("weights")]
    if not groups and quantises_something and settings.get("format") == "dense":  # all weights are plain
        return Scheme("", Encoding("fp8", None), skipped=(".",))
    formats = {section.get("format") or settings.get("format") for section in groups or [settings]}
    known = {f"{kind}-quantized" for kind in ("pack", "float", "int", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")}
    unknown = formats - known
    if unknown or not groups:
        lacking = "" if groups else " and no config_groups for weights"
        raise refusal(f"the compressed-tensors format {min(map(str, unknown or formats))!r}{lacking}")
    specs = [section["weights"] for section in groups]
    if types := {spec.get("type", "int") for spec in specs} - {"int", "float"}:
        raise refusal(f"weights of the type {min(map(str, types))!r}")
    block = next((tuple(spec["block_structure"]) for spec in specs if spec.get("block_structure")), None)
    encodings = [_integers(spec.get("num_bits"), spec.get("group_size") or (block and block[1])) for spec in specs]
    first = encodings[0]
    return Scheme(
        packing="",
        encoding=Encoding(f"fp{first.bits}", first.group) if specs[0].get("type") == "float" else first,
        skipped=_patterns(settings.get("ignore")),
        block=block or _DEFAULT_BLOCK,
        symmetric=any(spec.get("symmetric", True) for spec in specs),
        ordered=any(spec.get("actorder") in ("group", "dynamic", True) for spec in specs),
    )


def _modelopt(settings: Mapping[str, Any]) -> Scheme:
    settings = settings.get("quantization") or settings
    algorithm = str(settings.get("quant_algo")).upper()
    for section in _sections(settings):  # with MIXED_PRECISION, each layer names its own
        named = str(section.get("quant_algo")).upper()
        if named.endswith(_MODELOPT_RESCALED):
            raise refusal(f"ModelOpt's {named}, which rescales each layer's inputs,")
        if section.get("packing") == "ggml":
            raise refusal(f"ModelOpt's {named}")
    of_weights = algorithm.removeprefix("W4A16_").removeprefix("W4A8_")
    encoding = next((found for name, found in _MODELOPT.items() if of_weights.startswith(name)), None)
    if not encoding:
        raise refusal(f"ModelOpt's {algorithm}")
    return Scheme("", encoding, _patterns(settings.get("exclude_modules") or settings.get("ignore")))


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """Read a `quantization_config`, or refuse it by name."""
    for section in _sections(settings):
        _check_applied(section)
    scheme = _read(settings)
    sizes = (section.get("group_size") for section in _sections(settings))
    return scheme._replace(groups=tuple(sorted({size for size in sizes if isinstance(size, int) and size > 0})))


def _read(settings: Mapping[str, Any]) -> Scheme:
    is_modelopt = "quant_algo" in (settings.get("quantization") or settings)
    method = "modelopt" if is_modelopt else str(settings.get("quant_method")).lower().removeprefix("intel/")
    skipped = _patterns(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    if method == "fp8":
        block = settings.get("weight_block_size")
        return Scheme(
            "", Encoding("fp8", block and block[1]), skipped, (block[0], block[1]) if block else _DEFAULT_BLOCK
        )
    if method == "mxfp4":
        return Scheme("", _MXFP4, (r"^(?!.*\.experts)",))
    readers = {"awq": _awq, "gptq": _gptq, "auto-round": _auto_round, "compressed-tensors": _compressed_tensors}
    reader = _modelopt if is_modelopt else readers.get(method)
    if not reader:
        raise refusal(f"the quant_method {method!r}")
    return reader(settings)
