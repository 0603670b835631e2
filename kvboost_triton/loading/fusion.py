"""Replaces norms, gated activations and RoPE with fused kernels.

A module is replaced only after a self-test, in which the kernel must give the module's own output.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvboost_triton import device as devices
from kvboost_triton.backend.registry import Ops
from kvboost_triton.kv.spec import DeferredRope, LayerSpec, ModelTraits
from kvboost_triton.layers import fused, rope
from kvboost_triton.layers.attention import CONFIG_KEY
from kvboost_triton.layers.fused import ROPE_FUNCTION, Forward, change_forward, deferring_rope
from kvboost_triton.layers.linear import merged_linears
from kvboost_triton.loading import inspection, residuals
from kvboost_triton.loading.status import Status
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.reference.activation import KINDS

# The largest error allowed, as a share of each row's norm: a few roundings in that type.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_INPUT_SCALES = 1e-3, 1.0, 4.0  # where a norm's epsilon counts, where most inputs are, and where a clamp would
_MAX_HALVINGS = 4
_GATED_NORMS = fused.norm_then_gate, fused.gate_then_norm


def _candidates(module: nn.Module, ops: Ops) -> Iterator[tuple[Forward, Callable[..., Tensor]]]:
    """Yield each forward and kernel that may suit a module, going by its attributes."""
    children = module._modules.keys()
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if type(module).__name__.endswith("RMSNormGated") and isinstance(eps, float):
        kernels: Any = functools.partial(ops.rms_norm, eps=eps), ops.gated_activation
        yield from ((forward, kernels) for forward in _GATED_NORMS)
    elif "RMSNorm" in type(module).__name__ and isinstance(eps, float):
        if list(module._parameters) == ["weight"]:
            yield from ((fused.norm, functools.partial(ops.rms_norm, eps=eps, offset=offset)) for offset in (0.0, 1.0))
        elif not module._parameters:
            yield fused.weightless_norm, functools.partial(ops.rms_norm, eps=eps)
    for forward, names in fused.MLPS.items():
        if names <= children and all(hasattr(module._modules[name], "out_features") for name in names):
            yield from ((forward, functools.partial(ops.gated_activation, kind=kind)) for kind in KINDS)


def _agree(actual: Tensor, expected: Any) -> bool:
    """Return whether a kernel's output equals a module's, to within rounding."""
    if not isinstance(expected, Tensor) or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.is_meta:  # where there are only launches to look at
        return True
    error = (actual.float() - expected.float()).norm(dim=-1)
    size = expected.float().norm(dim=-1)
    underflow = torch.finfo(actual.dtype).tiny * actual.shape[-1] ** 0.5
    return bool((error <= _TOLERANCE[actual.dtype] * size + underflow).all())


def _within_range(module: nn.Module, inputs: Tensor) -> tuple[Tensor, Any]:
    """Return a self-test's inputs and the module's own output, after halving any inputs that make it overflow.

    Some real MLPs answer large random rows with more than fp16 can hold, and infinities prove nothing.
    """
    expected = module.forward(*inputs)
    for _ in range(_MAX_HALVINGS):
        if not isinstance(expected, Tensor) or expected.is_meta or expected.isfinite().all():
            break
        inputs = inputs / 2
        expected = module.forward(*inputs)
    return inputs, expected


def _role(module: nn.Module) -> str | None:
    """Return "norms" or "activations" for a module that ought to be fused, and None for any other.

    It goes by other signs than `_candidates` does, so that a module which that misses is reported.
    """
    name = type(module).__name__
    if "Norm" in name and not module._modules and not isinstance(module, nn.LayerNorm):  # which is one launch
        return "norms"
    linears: list[Any] = [child for child in module.children() if getattr(child, "out_features", None)]
    gated = linears and sum(linear.out_features for linear in linears[:-1]) == 2 * linears[-1].in_features
    return "activations" if gated and "MLP" in name else None


def _fuse_modules(model: PackedModel, traits: ModelTraits, ops: Ops) -> tuple[Counter[str], list[str]]:
    """Fuse norms and activations. Return how many of each, and why others were not fused.

    Each self-test runs inside a dry run, when a streamed layer's weights are on the device too.
    """
    chosen: dict[nn.Module, Forward] = {}
    refused: set[nn.Module] = set()
    rng = np.random.default_rng(0)

    def self_test(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        num_inputs = 2 if next(_candidates(module, ops))[0] in _GATED_NORMS else 1
        if kwargs or len(args) != num_inputs or args[0].ndim < 2 or args[0].dtype != traits.dtype:
            refused.add(module)
            return
        rows = (
            rng.standard_normal((num_inputs, 1, len(_INPUT_SCALES), args[0].shape[-1]))
            * np.array(_INPUT_SCALES)[:, None]
        )
        inputs, expected = _within_range(
            module, devices.upload(rows.astype(np.float32), traits.device).to(traits.dtype)
        )
        for forward, kernel in _candidates(module, ops):
            module.fused = kernel
            if _agree(forward(module, *inputs), expected):
                chosen[module] = forward
                return
        refused.add(module)

    modules = [module for module in model.module.modules() if any(_candidates(module, ops))]
    handles = [module.register_forward_pre_hook(self_test, with_kwargs=True) for module in modules]
    try:
        inspection.dry_run_on_zeros(model, num_tokens=1)
    finally:
        for handle in handles:
            handle.remove()
    swapped = chosen.keys() - refused
    for module in swapped:
        change_forward(module, chosen[module])
    missed = Counter(
        f"{type(module).__name__} {'failed its self-test' if module in refused else 'not recognised'}"
        for module in model.module.modules()
        if module in refused or (module not in swapped and _role(module))
    )
    counts = Counter("activations" if chosen[module] in fused.MLPS else "norms" for module in swapped)
    return counts, [f"{number} {cause}" for cause, number in missed.items()]


def _head_norms(module: Any, traits: ModelTraits) -> tuple[float, float] | None:
    """Return the eps and offset of an attention module's q_norm and k_norm, if the KV write can apply them."""
    norms: list[Any] = [getattr(module, name, None) for name in ("q_norm", "k_norm")]
    if any(getattr(type(norm), "forward", None) is not fused.norm for norm in norms):
        return None
    number = vars(module)[CONFIG_KEY].number
    size = traits.layers[number].head_size
    first, second = (norm.fused.keywords for norm in norms)
    rotates_whole_head = 2 * len(traits.frequencies[False][number]) == size
    fits = rotates_whole_head and first == second and all(norm.weight.shape == (size,) for norm in norms)
    return (first["eps"], first["offset"]) if fits else None


def _fuse_rope(model: PackedModel, traits: ModelTraits, ops: Ops, with_norms: bool) -> int:
    """Move RoPE into the KV write, if every layer's q, k and v come out as before. Return in how many layers."""
    if any(layer.latent for layer in traits.layers):
        return 0
    modules: list[Any] = [module for module in model.module.modules() if deferring_rope(type(module).forward)]
    classes = {module: type(module) for module in model.module.modules()}
    tokens = np.arange(1, 4, dtype=np.int32) * (traits.vocab_size // 4)
    positions = np.minimum([1, 37, 1000], traits.context_length - 1).astype(np.int32)
    slots = torch.arange(len(tokens), dtype=torch.int32, device=traits.device)
    before: list[Tensor] = []
    deferred: list[bool] = []

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        before.append(torch.cat([q, k, v], dim=1))
        return torch.zeros_like(q)

    def compare(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, pending_rope: DeferredRope | None = None) -> Tensor:
        if pending_rope:
            deferred.append(True)
            k_pages, v_pages = k.new_empty((2, 1, *k.shape))  # one page, which holds just these tokens
            q = ops.rope_write(q, k, v, pending_rope.cos, pending_rope.sin, k_pages, v_pages, slots, pending_rope.norms)
            k = k_pages[0]
            v = v_pages[0]
        if not _agree(torch.cat([q, k, v], dim=1), before[layer.number]):
            raise NotImplementedError
        return torch.zeros_like(q)

    model.dry_run(record, tokens, positions)
    configs = {module: vars(module)[CONFIG_KEY] for module in modules if CONFIG_KEY in vars(module)}
    for module in modules:
        change_forward(module, deferring_rope(type(module).forward))  # type: ignore[arg-type]
        if with_norms and module in configs and (settings := _head_norms(module, traits)):
            vars(module)[CONFIG_KEY] = configs[module]._replace(head_norms=settings)
            change_forward(module.q_norm, fused.norm_before_rope)
            change_forward(module.k_norm, fused.norm_before_rope)
    try:
        model.dry_run(compare, tokens, positions, attend_pre_rope=compare)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError):  # its angles or its arguments have another form
        for module, original_class in classes.items():
            module.__class__ = original_class
        for module, config in configs.items():
            vars(module)[CONFIG_KEY] = config
        return 0
    return len(deferred)


def _shorten_calls(model: nn.Module) -> None:
    """Take PyTorch's dispatch out of the calls that an eager step makes in every layer."""
    modules: list[Any] = list(model.modules())
    for module in [*modules, *merged_linears(model)]:
        vars(module).update(module._modules)  # or each would be found only after a failed lookup
        if hasattr(module, "next_norm") or "forward" in vars(module):
            continue
        if type(module) is nn.Linear:
            change_forward(module, fused.call_linear, "__call__")
        elif hasattr(module, "merged_into") or type(module).forward.__module__ == fused.__name__:
            fused.call_directly(module)


def install(model: PackedModel, traits: ModelTraits, ops: Ops, streams: bool = False) -> Status:
    """Fuse the norms, activations, RoPEs and residual sums that pass their self-tests."""
    counts, causes = _fuse_modules(model, traits, ops)
    ropes = _fuse_rope(model, traits, ops, with_norms=True) or _fuse_rope(model, traits, ops, with_norms=False)
    if not ropes and rope.has_rope(model.module):
        causes.append(f"RoPE is not applied by an {ROPE_FUNCTION} that the kernel matches")
    sums = 0
    if not streams:  # or the next layer's norm would not be on the device yet
        sums = residuals.fuse(model, ops)
        _shorten_calls(model.module)
    state = f"{counts['norms']} norms, {counts['activations']} activations, {ropes} RoPEs, {sums} sums"
    return Status("fused modules", state, "; ".join(causes))
