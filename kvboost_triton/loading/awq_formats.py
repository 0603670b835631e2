"""4-bit checkpoints: which are understood, and how their tensors become our layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvboost_triton import w4
from kvboost_triton.layers.linear import PackedLinear

_TAKEN = "the engine takes AutoAWQ gemm and gemv, and compressed-tensors pack-quantized, in 4 bits"


class Scheme(NamedTuple):
    layout: str  # "gemm", "gemv" or "pack-quantized"
    group: int | None  # as the config has it; None for one group a row
    symmetric: bool
    skipped: tuple[str, ...]  # for plans from the config alone; a checkpoint's own tensors say more

    @property
    def names(self) -> tuple[str, str, str]:
        """The names of a module's codes, scales and zeros."""
        if self.layout == "pack-quantized":
            return "weight_packed", "weight_scale", "weight_zero_point"
        return "qweight", "scales", "qzeros"

    def shapes(self, inputs: int, outputs: int, groups: int) -> tuple[tuple[int, int], ...]:
        """The shapes of a module's codes, scales and zeros. In gemv, the last two may be wider."""
        if self.layout == "gemm":
            return (inputs, outputs // 8), (groups, outputs), (groups, outputs // 8)
        zeros = (outputs, -(-groups // 8)) if self.layout == "gemv" else (-(-outputs // 8), groups)
        return (outputs, inputs // 8), (outputs, groups), zeros

    def groups(self, inputs: int, scales: tuple[int, ...] | None = None) -> int:
        """The number of groups in a row: from the scales' shape, unless there is none or gemv has padded it."""
        if scales is None or len(scales) != 2 or self.layout == "gemv":
            return inputs // (self.group or inputs)
        return scales[0] if self.layout == "gemm" else scales[1]


def _refuse(what: str) -> ValueError:
    return ValueError(f"checkpoints with {what} are not supported: {_TAKEN}")


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """Read a config's `quantization_config`, or refuse it by name."""
    method = str(settings.get("quant_method")).lower()
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        bits, group = (
            settings.get("bits", settings.get("w_bit", 4)),
            settings.get("group_size", settings.get("q_group_size", 128)),
        )
        if layout not in ("gemm", "gemv") or settings.get("backend") == "llm-awq":
            raise _refuse(f"the AWQ version {settings.get('backend') if layout in ('gemm', 'gemv') else layout!r}")
        symmetric, skipped = False, settings.get("modules_to_not_convert")
    elif method == "compressed-tensors":
        layout, skipped = str(settings.get("format")), settings.get("ignore")
        groups = list((settings.get("config_groups") or {}).values())
        if layout != "pack-quantized" or not groups:
            raise _refuse(f"the compressed-tensors format {layout!r}")
        for section in settings, *groups:
            for extra in "kv_cache_scheme", "transform_config", "input_activations", "output_activations":
                if section.get(extra):
                    raise _refuse(extra)
        weights = [section.get("weights") or {} for section in groups]
        for spec in weights:
            if spec.get("type", "int") != "int" or spec.get("strategy", "group") not in ("group", "channel"):
                raise _refuse(f"{spec.get('type')} weights, quantised by {spec.get('strategy')}")
            if spec.get("actorder") in ("group", "dynamic", True):
                raise _refuse(f"actorder={spec['actorder']!r}")
        bits = next((spec.get("num_bits") for spec in weights if spec.get("num_bits") != 4), 4)
        group, symmetric = weights[0].get("group_size"), any(spec.get("symmetric", True) for spec in weights)
    else:
        raise _refuse(f"the quant_method {method!r}")
    if bits != 4:
        raise _refuse(f"{bits}-bit weights")
    return Scheme(layout, group if group and group > 0 else None, symmetric, tuple(skipped or ()))


def repack(
    scheme: Scheme, read: Callable[[str], Tensor | None], empty: PackedLinear, device: torch.device
) -> w4.Weights:
    """Turn a module's tensors into our layout, a slice at a time, on the device."""
    (groups, outputs), inputs = empty.scales.shape, empty.in_features
    stored, scales, zeros = map(read, scheme.names)
    assert stored is not None and scales is not None
    codes = torch.empty_like(empty.codes, device=device)
    if scheme.layout == "gemm":
        step = max(8, w4.SCRATCH_WEIGHTS // outputs // 8 * 8)
        for start in range(0, inputs, step):
            unpacked = w4.unpack(stored[start : start + step].to(device), w4.INTERLEAVED)
            codes[:, start // 8 : (start + step) // 8] = w4.pack(unpacked.T)
    else:
        if scheme.layout == "gemv" and (used := int(scales.any(0).sum())) != groups:  # the padding is zeros
            raise ValueError(f"a layer has scales for {used} groups, and the group_size in config.json makes {groups}")
        step, scales = max(1, w4.SCRATCH_WEIGHTS // inputs), scales[:, :groups].T
        for start in range(0, outputs, step):
            codes[start : start + step] = w4.pack(w4.unpack(stored[start : start + step].to(device), w4.IN_ORDER))

    if zeros is None:
        zeros = torch.full((groups, outputs), 8, dtype=torch.uint8)
    elif scheme.layout == "gemm":
        zeros = w4.unpack(zeros, w4.INTERLEAVED)
    elif scheme.layout == "gemv":
        zeros = w4.unpack(zeros, w4.IN_ORDER)[:, :groups].T
    else:
        zeros = w4.unpack(zeros.T, w4.IN_ORDER)[:, :outputs]
    scales, zeros = (
        torch.empty_like(like, device=device).copy_(source)  # type: ignore[arg-type]
        for source, like in ((scales, empty.scales), (zeros, empty.zeros))
    )
    return w4.Weights(codes, scales, zeros)
