"""LoRA adapters in PEFT's format, as hooks on the model's linear layers.

A hook adds to a layer's output and needs nothing of its weights, so it works over 4-bit, streamed and merged layers.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from kvboost_triton.loading.awq_formats import PackedLinear

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_APPLIED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_IN_THE_WEIGHTS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_OF_NO_EFFECT = {"base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"}
_OF_TRAINING = {
    "lora_dropout",
    "init_lora_weights",
    "eva_config",
    "runtime_config",
    "megatron_core",
    "qalora_group_size",
}
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"  # the others change the model's own weights


@dataclasses.dataclass(eq=False)
class Adapter:
    digest: str  # of all that it does to the model, which goes into the cache's root hash
    factors: dict[str, tuple[Tensor, Tensor]]  # by module: [inputs, rank], and [rank, outputs] with the scale in it
    retired: bool = False  # it has lost its name, and goes when its last request has ended

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        return [
            model.get_submodule(name).register_forward_hook(functools.partial(_add, *pair))
            for name, pair in self.factors.items()
        ]


def _add(down: Tensor, up: Tensor, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    rows = args[0].reshape(-1, len(down))
    return torch.addmm(output.reshape(-1, up.shape[1]), rows @ down, up).view(output.shape)


def _read(path: str, hub: Mapping[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    try:
        import peft
    except ImportError:
        raise RuntimeError('adapters need PEFT: in a checkout, run pip install ".[lora]"') from None
    hub = {name: value for name, value in hub.items() if name in ("cache_dir", "token")}
    config = peft.PeftConfig.from_pretrained(path, **hub)
    if not isinstance(config, peft.LoraConfig):
        raise ValueError(f"{path} is a {type(config).__name__} adapter, and only LoRA is supported")
    known, plain = _APPLIED | _IN_THE_WEIGHTS | _OF_NO_EFFECT | _OF_TRAINING, peft.LoraConfig()
    changed = [
        name
        for name, value in vars(config).items()
        if name not in known and value and value != getattr(plain, name, None)
    ]
    if "target_parameters" in changed:
        raise ValueError(
            f"{path} adapts parameters such as MoE experts (target_parameters); only linear layers are supported"
        )
    if changed := changed + ["init_lora_weights"] * (config.init_lora_weights not in _PLAIN_STARTS):
        raise ValueError(f"{path} sets {changed[0]}={getattr(config, changed[0])!r}, and only plain LoRA is supported")
    try:
        return config, peft.load_peft_weights(path, device="cpu", **hub)
    except SafetensorError as error:
        raise ValueError(f"the weights of {path} are damaged: {error}") from error


def linear_shapes(model: nn.Module) -> dict[str, tuple[int, int]]:
    linears = ((name, own) for name, own in model.named_modules() if isinstance(own, nn.Linear | PackedLinear))
    return {name: (own.in_features, own.out_features) for name, own in linears}


def is_head(model: Any, weight: Tensor) -> bool:
    """Within the rounding of the narrowest type that either may have been in."""
    own = getattr(model.get_output_embeddings(), "weight", None)
    if own is None or own.shape != weight.shape:
        return False
    pieces = zip(own.split(4096), weight.split(4096), strict=True)
    return all(torch.allclose(ours.float().cpu(), theirs.float(), rtol=2**-7, atol=1e-7) for ours, theirs in pieces)


def load(
    path: str,
    shapes: dict[str, tuple[int, int]],
    is_head: Callable[[Tensor], bool],
    device: torch.device,
    dtype: torch.dtype,
    hub: Mapping[str, Any],
) -> Adapter:
    config, weights = _read(path, hub)
    from peft.utils.other import get_pattern_key

    pairs: dict[str, dict[str, Tensor]] = {}
    for key, weight in sorted(weights.items()):
        if key.endswith("lm_head.base_layer.weight") and is_head(weight):  # PEFT saves a copy in case it was resized
            continue
        if not (found := _KEY.fullmatch(key)) or found[1] not in shapes:
            raise ValueError(f"{path} holds {key}, which is not a LoRA factor of one of this model's linear layers")
        pairs.setdefault(found[1], {})[found[2]] = weight.float()
    if not pairs:
        raise ValueError(f"{path} holds no weights")
    digest, factors = hashlib.sha256(), {}
    for name, pair in pairs.items():
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, name), config.r)
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)
        expected = {"A": (rank, shapes[name][0]), "B": (shapes[name][1], rank)}
        if (given := {part: tuple(own.shape) for part, own in pair.items()}) != expected:
            raise ValueError(f"{path} is for another model: {name} needs factors of {expected}, not {given}")
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        down, up = (own.T.contiguous().to(dtype) for own in (pair["A"], pair["B"] * scale))
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"the factors of {name} in {path} are not finite in {dtype}")
        digest.update(
            f"{name} {rank} ".encode()
            + b"".join(own.flatten().view(torch.uint8).numpy().tobytes() for own in (down, up))
        )
        factors[name] = down.to(device), up.to(device)
    return Adapter(digest.hexdigest(), factors)
