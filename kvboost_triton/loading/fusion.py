"""Tries each module beside the kernel that could replace it, and swaps it where the two agree."""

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
from kvboost_triton.kv.spec import DeferredRope, LayerSpec, ModelSpec
from kvboost_triton.layers import fused, rope
from kvboost_triton.layers.attention import FORM
from kvboost_triton.layers.fused import ROPE_FUNCTION, Forward, change_forward, deferring_rope
from kvboost_triton.loading import residuals
from kvboost_triton.loading.status import Status
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.reference.activation import KINDS

# The largest error allowed, as a share of each row's norm: a few roundings in that type.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_SIZES = 1e-3, 1.0, 4.0  # of the trial's rows: where a norm's epsilon counts, where most are, and where a clamp would
_MOST_HALVINGS = 4
_GATED = fused.norm_then_gate, fused.gate_then_norm


def _candidates(module: nn.Module, ops: Ops) -> Iterator[tuple[Forward, Callable[..., Tensor]]]:
    """Yields the forwards and kernels that may suit a module, going by its attributes."""
    children = module._modules.keys()
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if type(module).__name__.endswith("RMSNormGated") and isinstance(eps, float):
        kernels: Any = functools.partial(ops.rms_norm, eps=eps), ops.gated_activation
        yield from ((forward, kernels) for forward in _GATED)
    elif "RMSNorm" in type(module).__name__ and isinstance(eps, float):
        if list(module._parameters) == ["weight"]:
            yield from ((fused.norm, functools.partial(ops.rms_norm, eps=eps, offset=offset)) for offset in (0.0, 1.0))
        elif not module._parameters:
            yield fused.weightless_norm, functools.partial(ops.rms_norm, eps=eps)
    for forward, names in fused.MLPS.items():
        if names <= children and all(hasattr(module._modules[name], "out_features") for name in names):
            yield from ((forward, functools.partial(ops.gated_activation, kind=kind)) for kind in KINDS)


def _agree(ours: Tensor, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor) or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if ours.is_meta:  # where there are only launches to look at
        return True
    error = (ours.float() - theirs.float()).norm(dim=-1)
    size = theirs.float().norm(dim=-1)
    underflow = torch.finfo(ours.dtype).tiny * ours.shape[-1] ** 0.5
    return bool((error <= _TOLERANCE[ours.dtype] * size + underflow).all())


def _within_range(module: nn.Module, inputs: Tensor) -> tuple[Tensor, Any]:
    """Return a trial's inputs and the module's own output, after halving any inputs that make it overflow.

    Some real MLPs answer large random rows with more than fp16 can hold, and infinities prove nothing.
    """
    theirs = module.forward(*inputs)
    for _ in range(_MOST_HALVINGS):
        if not isinstance(theirs, Tensor) or theirs.is_meta or theirs.isfinite().all():
            break
        inputs = inputs / 2
        theirs = module.forward(*inputs)
    return inputs, theirs


def _role(module: nn.Module) -> str | None:
    """Whether a module is a norm or a gated MLP, by other signs than `_candidates` reads, so that a miss shows."""
    name = type(module).__name__
    if "Norm" in name and not module._modules and not isinstance(module, nn.LayerNorm):  # which is one launch
        return "norms"
    linears: list[Any] = [child for child in module.children() if getattr(child, "out_features", None)]
    gated = linears and sum(linear.out_features for linear in linears[:-1]) == 2 * linears[-1].in_features
    return "activations" if gated and "MLP" in name else None


def _fuse_modules(model: PackedModel, spec: ModelSpec, ops: Ops) -> tuple[Counter[str], list[str]]:
    """Fuse norms and activations. Returns how many of each, and why others were not.

    Each module is tried from inside a forward pass, when a streamed layer's weights are on the device too.
    """
    chosen: dict[nn.Module, Forward] = {}
    refused: set[nn.Module] = set()
    rng = np.random.default_rng(0)

    def examine(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        count = 2 if next(_candidates(module, ops))[0] in _GATED else 1
        if kwargs or len(args) != count or args[0].ndim < 2 or args[0].dtype != spec.dtype:
            refused.add(module)
            return
        rows = rng.standard_normal((count, 1, len(_SIZES), args[0].shape[-1])) * np.array(_SIZES)[:, None]
        inputs, theirs = _within_range(module, devices.upload(rows.astype(np.float32), spec.device).to(spec.dtype))
        for forward, kernel in _candidates(module, ops):
            module.fused = kernel
            if _agree(forward(module, *inputs), theirs):
                chosen[module] = forward
                return
        refused.add(module)

    modules = [module for module in model.module.modules() if any(_candidates(module, ops))]
    handles = [module.register_forward_pre_hook(examine, with_kwargs=True) for module in modules]
    try:
        model.trial(lambda layer, q, k, v: torch.zeros_like(q), *np.zeros((2, 1), dtype=np.int32))
    finally:
        for handle in handles:
            handle.remove()
    swapped = chosen.keys() - refused
    for module in swapped:
        change_forward(module, chosen[module])
    missed = Counter(
        f"{type(module).__name__} {'failed the trial' if module in refused else 'not recognised'}"
        for module in model.module.modules()
        if module in refused or (module not in swapped and _role(module))
    )
    counts = Counter("activations" if chosen[module] in fused.MLPS else "norms" for module in swapped)
    return counts, [f"{count} {cause}" for cause, count in missed.items()]


def _head_norms(module: Any, spec: ModelSpec) -> tuple[float, float] | None:
    """The eps and offset of an attention module's q_norm and k_norm, if the KV write can apply them."""
    norms: list[Any] = [getattr(module, name, None) for name in ("q_norm", "k_norm")]
    if any(getattr(type(norm), "forward", None) is not fused.norm for norm in norms):
        return None
    number = vars(module)[FORM].number
    size = spec.layers[number].head_size
    (first, second) = (norm.fused.keywords for norm in norms)
    is_whole = 2 * len(spec.frequencies[False][number]) == size
    fits = is_whole and first == second and all(norm.weight.shape == (size,) for norm in norms)
    return (first["eps"], first["offset"]) if fits else None


def _fuse_rope(model: PackedModel, spec: ModelSpec, ops: Ops, with_norms: bool) -> int:
    """Move RoPE into the KV write, if every layer's q, k and v come out as before. Returns in how many layers."""
    if any(layer.latent for layer in spec.layers):
        return 0
    modules: list[Any] = [module for module in model.module.modules() if deferring_rope(type(module).forward)]
    classes = {module: type(module) for module in model.module.modules()}
    tokens = np.arange(1, 4, dtype=np.int32) * (spec.vocab_size // 4)
    positions = np.minimum([1, 37, 1000], spec.context_length - 1).astype(np.int32)
    slots = torch.arange(len(tokens), dtype=torch.int32, device=spec.device)
    before: list[Tensor] = []
    deferred: list[bool] = []

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        before.append(torch.cat([q, k, v], dim=1))
        return torch.zeros_like(q)

    def compare(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor, turn: DeferredRope | None = None) -> Tensor:
        if turn:
            deferred.append(True)
            k_pages, v_pages = k.new_empty((2, 1, *k.shape))  # one page, which holds just these tokens
            q = ops.rope_write(q, k, v, turn.cos, turn.sin, k_pages, v_pages, slots, turn.norms)
            k = k_pages[0]
            v = v_pages[0]
        if not _agree(torch.cat([q, k, v], dim=1), before[layer.number]):
            raise NotImplementedError
        return torch.zeros_like(q)

    model.trial(record, tokens, positions)
    forms = {module: vars(module)[FORM] for module in modules if FORM in vars(module)}
    for module in modules:
        change_forward(module, deferring_rope(type(module).forward))  # type: ignore[arg-type]
        if with_norms and module in forms and (settings := _head_norms(module, spec)):
            vars(module)[FORM] = forms[module]._replace(head_norms=settings)
            change_forward(module.q_norm, fused.norm_before_rope)
            change_forward(module.k_norm, fused.norm_before_rope)
    try:
        model.trial(compare, tokens, positions, attend_pre_rope=compare)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError):  # its angles or its arguments have another form
        for module, kind in classes.items():
            module.__class__ = kind
        for module, form in forms.items():
            vars(module)[FORM] = form
        return 0
    return len(deferred)


def _shorten_calls(model: nn.Module) -> None:
    """Take PyTorch's dispatch out of the calls that an eager step makes in every layer."""
    modules: list[Any] = list(model.modules())
    for module in [*modules, *{module.merged_into[0] for module in modules if hasattr(module, "merged_into")}]:
        vars(module).update(module._modules)  # or each would be found only after a failed lookup
        if hasattr(module, "next_norm") or "forward" in vars(module):
            continue
        if type(module) is nn.Linear:
            change_forward(module, fused.call_linear, "__call__")
        elif hasattr(module, "merged_into") or type(module).forward.__module__ == fused.__name__:
            fused.call_directly(module)


def install(model: PackedModel, spec: ModelSpec, ops: Ops, streams: bool = False) -> Status:
    """Fuse the norms, activations, RoPEs and residual sums that pass their trials."""
    counts, causes = _fuse_modules(model, spec, ops)
    ropes = _fuse_rope(model, spec, ops, with_norms=True) or _fuse_rope(model, spec, ops, with_norms=False)
    if not ropes and rope.has_rope(model.module):
        causes.append(f"RoPE is not applied by an {ROPE_FUNCTION} that the kernel matches")
    sums = 0 if streams else residuals.fuse(model, ops)  # the next layer's norm would not be on the device yet
    if not streams:
        _shorten_calls(model.module)
    state = f"{counts['norms']} norms, {counts['activations']} activations, {ropes} RoPEs, {sums} sums"
    return Status("fused modules", state, "; ".join(causes))
