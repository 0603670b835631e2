"""Finds out by trial how a model attends, how its keys turn, and whether it is right on paged attention."""

from __future__ import annotations

import dataclasses
import functools
import warnings

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvboost_triton.backend.registry import ExpertsShape, LinearShape, Shape
from kvboost_triton.batch import Ints
from kvboost_triton.hf import support
from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import LayerSpec, ModelSpec, UnsupportedModel
from kvboost_triton.layers import attention, moe, rope
from kvboost_triton.layers.parts import tensors, vocabulary_size
from kvboost_triton.layers.quantised_linear import PackedEmbedding, PackedLinear
from kvboost_triton.model import forward
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.moe import Experts
from kvboost_triton.options import EngineOptions
from kvboost_triton.recurrence import ScanShape, StateShape, StateUse
from kvboost_triton.reference.gather import rotate
from kvboost_triton.rotation import Frequencies

# The largest errors allowed: of turned keys, as a share of their norm, and of logits, as a share of their spread.
_KEY_TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_LOGIT_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
_TURNED_TOKENS = 3
_TRIAL_LENGTH = 12


def survey(
    module: PreTrainedModel, device: torch.device, embeds_on_host: bool = False
) -> tuple[PackedModel, ModelSpec]:
    """Take over the engine's copy of a model, and describe it. Its keys do not move until `with_frequencies`."""
    long_above = rope.install(module, device)
    model = PackedModel(module, device, embeds_on_host)
    routed = dict[ExpertsShape, None]()
    moe.install(module, functools.partial(_note_experts, routed))
    layers, states = _find_layers(model)
    still = [np.zeros(rope.half_width(module, layer.head_size)) for layer in layers]
    return model, ModelSpec(
        device=device,
        dtype=module.dtype,
        weight_bytes=sum(tensor.nbytes for tensor in tensors(module)),
        vocab_size=vocabulary_size(module),
        context_length=rope.context_length(module.config.get_text_config()),
        long_above=long_above,
        layers=layers,
        frequencies=dict.fromkeys([False, long_above is not None], still),
        experts=tuple(routed),
        states=states,
    )


def _note_experts(
    shapes: dict[ExpertsShape, None], x: Tensor, chosen: Tensor, shares: Tensor | None, weights: Experts, live: Tensor
) -> Tensor:
    """Stands in for the experts until the kernels have been chosen."""
    count, hidden, inner = weights.shape
    form = (
        weights.activation,
        weights.up_bias is not None,
        any(isinstance(stack, Tensor) and stack.stride(2) != 1 for stack in weights[:2]),
        None if shares is None else shares.dtype,
        tuple(None if isinstance(stack, Tensor) else stack.encoding for stack in (weights.up, weights.down)),
        (weights.up_order is not None, weights.down_order is not None),
        0 if weights.places is None else weights.up.shape[0],
    )
    shapes[ExpertsShape(count, chosen.shape[1], hidden, inner, *form)] = None
    return torch.zeros_like(x)


def _find_layers(model: PackedModel) -> tuple[tuple[LayerSpec, ...], tuple[StateShape, ...]]:
    """Pass one token through the model, to see how each layer really attends, and what states it keeps."""
    layers = list[LayerSpec]()
    config = model.module.config.get_text_config()
    dtype = model.module.dtype
    given: list[tuple[Tensor, Tensor]] = []

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if v.shape != k.shape or not q.dtype == k.dtype == v.dtype == dtype:
            raise NotImplementedError("its queries, keys and values differ in head size or dtype")
        source = next((number for number, pair in enumerate(given) if all(map(_is_same, pair, (k, v)))), None)
        given.append((k, v))
        layers.append(layer._replace(source=source, sinks=None if layer.sinks is None else torch.empty(0)))
        return torch.zeros_like(q)

    refuse = functools.partial(UnsupportedModel, model.module.config)
    try:
        states = model.trial(record, *np.zeros((2, 1), dtype=np.int32))
    except NotImplementedError as error:
        raise refuse(str(error)) from error
    except (AttributeError, TypeError, KeyError, IndexError, ValueError) as error:
        raise refuse(f"a trial step raised {error!r}") from error
    kinds = getattr(config, "layer_types", None)
    numbers = [layer.number for layer in layers]
    if kinds and sum(isinstance(shape, ScanShape) for shape in states) < sum(kind in support.SCANS for kind in kinds):
        raise refuse("its recurrent layers are neither gated delta nets nor Mamba-2")
    if states and not layers:
        raise refuse("it has no attention layer")
    attending = [
        at for at in range(config.num_hidden_layers) if not (states and kinds) or kinds[at] in support.ATTENDING
    ]
    if numbers != attending:
        raise refuse("not every layer attends once, through transformers' attention interface")
    attention.renumber(model.module, numbers)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    covers_context = (getattr(config, "sliding_window", None) or 0) >= rope.context_length(config)
    if slides and not (covers_context or support.is_tested(config) or any(layer.window for layer in layers)):
        raise refuse("its sliding window exists only in the attention mask")
    if kinds and support.is_tested(config):  # transformers makes its masks from the config, which a caller may edit
        windows = [config.sliding_window if kinds[at] == "sliding_attention" else None for at in numbers]
        if windows != [layer.window for layer in layers]:
            raise ValueError("the config's sliding_window and layer_types differ from those of the model's layers")
    return tuple(layer._replace(number=at) for at, layer in enumerate(layers)), tuple(states)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage() is second.untyped_storage()
        and int(first.storage_offset() - second.storage_offset()) == 0
    )


def kernel_shapes(module: PreTrainedModel, spec: ModelSpec, options: EngineOptions) -> list[Shape]:
    """The shapes for which the model will launch the kernels."""
    packed = [one for one in module.modules() if isinstance(one, PackedLinear | PackedEmbedding)]
    forms = ((one.weights.shape[1], one.weights.encoding, getattr(one, "bias", None) is not None) for one in packed)
    linears = tuple(dict.fromkeys(LinearShape(*form) for form in forms))
    first, *others = {
        Shape(
            spec.dtype,
            layer.heads,
            layer.kv_heads,
            layer.head_size,
            options.block_size,
            layer.softcap,
            half=len(frequencies),
            bits=options.kv_cache_bits,
            sinks=layer.sinks is not None,
            chunked=layer.chunk is not None,
            latent=layer.latent,
            interleaved=spec.interleaved,
        ): None
        for layer, frequencies in zip(spec.layers, spec.frequencies[False], strict=True)
    }
    states = tuple(dict.fromkeys(spec.states))
    return [first._replace(linears=linears, experts=spec.experts, vocabulary=spec.vocab_size, states=states), *others]


def with_frequencies(model: PackedModel, spec: ModelSpec) -> ModelSpec:
    """Add each layer's RoPE frequencies, if a shift in position turns all keys and leaves the values alone."""
    seen = {regime: _at_several_positions(model, spec, regime) for regime in spec.frequencies}
    for interleaved in False, True:
        found = {regime: _fit_frequencies(model, spec, regime, interleaved, *trial) for regime, trial in seen.items()}
        if all(len(layers) == len(spec.layers) for layers in found.values()):
            return dataclasses.replace(spec, frequencies=found, moves_keys=True, interleaved=interleaved)
    if not rope.has_rope(model.module):
        raise UnsupportedModel(model.module.config, support.NEEDS_ROPE.format("positions in another way"))
    return spec


def _at_several_positions(model: PackedModel, spec: ModelSpec, long_rope: bool) -> tuple[Ints, list[Tensor]]:
    """Some positions, and each layer's keys and values for the same few tokens at them."""
    count = _TURNED_TOKENS
    shifts = np.minimum([0, 1, 37, 1000], spec.context_length - 1).astype(np.int32).repeat(count)
    tokens = np.resize(np.arange(1, count + 1, dtype=np.int32) * (spec.vocab_size // (count + 1)), len(shifts))
    seen: list[Tensor] = []

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seen.append(torch.stack([k, v]).cpu().double())
        values = torch.cat([k, v], dim=2) if layer.latent else v
        return values.repeat_interleave(layer.heads // layer.kv_heads, dim=1)  # each token sees only itself

    model.trial(record, tokens, shifts, long_rope)
    return shifts, seen


def _fit_frequencies(
    model: PackedModel, spec: ModelSpec, long_rope: bool, interleaved: bool, shifts: Ints, seen: list[Tensor]
) -> list[np.ndarray]:
    """Each layer's frequencies, up to the first layer that none of the model's fit."""
    held = {table.tobytes(): table for table in rope.frequencies(model.module, long_rope)}
    layers = []
    for kv, still in zip(seen, spec.frequencies[long_rope], strict=True):
        candidates = [table for table in held.values() if len(table) <= len(still)] + [still]
        cos_sin = [
            Frequencies([candidate]).rotation(torch.from_numpy(shifts)).cos_sin[:, 0] for candidate in candidates
        ]
        keys, values = kv[:, :_TURNED_TOKENS].repeat(1, len(shifts) // _TURNED_TOKENS, 1, 1)
        errors = [float((rotate(keys, turn, interleaved) - kv[0]).norm()) for turn in cos_sin]
        limits = _KEY_TOLERANCE[spec.dtype] * kv.flatten(1).norm(dim=1)
        if not (min(errors) <= limits[0] and (values - kv[1]).norm() <= limits[1]):
            break
        layers.append(candidates[int(np.argmin(errors))])
    return layers


@torch.inference_mode()
def check_untested(model: PackedModel, pool: KVPool, original: PreTrainedModel, strict: bool) -> None:
    """Refuse untested code unless two packed steps of two sequences match its own forward pass."""
    tokens = np.random.default_rng(0).integers(pool.spec.vocab_size, size=(2, _TRIAL_LENGTH), dtype=np.int32)
    pages = np.arange(2 * -(-_TRIAL_LENGTH // pool.page_size)).reshape(2, -1)
    pool.resize(pages.size)
    pool.states.resize(1, 0)
    for step, positions in enumerate(np.split(np.arange(_TRIAL_LENGTH, dtype=np.int32), [_TRIAL_LENGTH - 2])):
        parts = [
            ScheduledSequence(text[positions], positions, table.tolist(), 1)
            for text, table in zip(tokens, pages, strict=True)
        ]
        uses = [StateUse(slot) if step else StateUse(-1, [(len(positions) - 1, slot)]) for slot in range(2)]
        parts = [rows._replace(state=use) for rows, use in zip(parts, uses, strict=True)]
        ours = forward.compute(model, pool, *forward.pack(model, pool, parts)).logits.float().cpu()
        if len(ours) != len(parts):
            raise UnsupportedModel(original.config, "its forward pass does not apply logits_to_keep")

    with torch.no_grad():
        theirs = original.eval()(torch.from_numpy(tokens).long().to(original.device), use_cache=False).logits
    theirs = theirs[:, -1].float().cpu()
    tolerance = max(_LOGIT_TOLERANCE[pool.spec.dtype], _LOGIT_TOLERANCE.get(original.dtype, 0))
    if not (ours - theirs).std() <= tolerance * theirs.std():
        raise UnsupportedModel(original.config, "on paged attention its logits differ from its own forward pass")
    if support.is_accepted(original.config):
        return
    if strict:
        raise UnsupportedModel(
            original.config,
            "it is not a tested architecture. It has passed a short trial, so strict=False will load it",
        )
    warnings.warn(
        f"{original.config.model_type} is not a tested architecture. It passed a short trial; "
        "compare some real outputs with transformers' before relying on it",
        stacklevel=2,
    )
