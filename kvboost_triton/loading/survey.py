"""Finds out by trial how a model attends, how its keys turn, and whether it is right on paged attention."""

from __future__ import annotations

import functools
import warnings

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvboost_triton.kv.pool import KVPool
from kvboost_triton.kv.spec import LayerSpec, ModelSpec, UnsupportedModel
from kvboost_triton.layers import rope
from kvboost_triton.layers.linear import PackedLinear
from kvboost_triton.loading.memory_plan import tensors
from kvboost_triton.loading.support import TESTED
from kvboost_triton.model import forward
from kvboost_triton.model.forward import PackedModel
from kvboost_triton.model.step import Rows
from kvboost_triton.ops import Shape
from kvboost_triton.options import EngineOptions
from kvboost_triton.reference.gather import rotate
from kvboost_triton.rotation import Frequencies

# The largest errors allowed: of turned keys, as a share of their norm, and of logits, as a share of their spread.
_KEY_TOLERANCE = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_LOGIT_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.2}
_TURNED_TOKENS, _TRIAL_LENGTH = 3, 12


def survey(
    module: PreTrainedModel, device: torch.device, embeds_on_host: bool = False
) -> tuple[PackedModel, ModelSpec]:
    """Take over the engine's copy of a model, and describe it. Its keys do not move until `find_frequencies`."""
    long_above = rope.install(module, device)
    model = PackedModel(module, device, embeds_on_host)
    layers = _find_layers(model)
    still = np.zeros((len(layers), min(rope.half_width(module), layers[0].head_size // 2)))
    return model, ModelSpec(
        device=device,
        dtype=module.dtype,
        weight_bytes=sum(tensor.nbytes for tensor in tensors(module)),
        vocab_size=module.get_input_embeddings().weight.shape[0],
        context_length=rope.context_length(module.config.get_text_config()),
        long_above=long_above,
        layers=layers,
        frequencies=dict.fromkeys([False, long_above is not None], still),
    )


def _find_layers(model: PackedModel) -> tuple[LayerSpec, ...]:
    """Pass one token through the model, to see how each layer really attends."""
    layers, config, dtype = list[LayerSpec](), model.module.config.get_text_config(), model.module.dtype

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if v.shape != k.shape or not q.dtype == k.dtype == v.dtype == dtype:
            raise NotImplementedError("its queries, keys and values differ in head size or dtype")
        layers.append(layer)
        return torch.zeros_like(q)

    refuse = functools.partial(UnsupportedModel, model.module.config)
    try:
        model.trial(record, *np.zeros((2, 1), dtype=np.int32))
    except NotImplementedError as error:
        raise refuse(str(error)) from error
    except (AttributeError, TypeError, KeyError, IndexError) as error:
        raise refuse(f"a trial step raised {error!r}") from error
    if [layer.number for layer in layers] != list(range(config.num_hidden_layers)):
        raise refuse("not every layer attends once, through transformers' attention interface")
    if len({(layer.heads, layer.kv_heads, layer.head_size) for layer in layers}) > 1:
        raise refuse("its layers differ in their numbers or sizes of heads")
    kinds = getattr(config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and config.model_type not in TESTED and not any(layer.window for layer in layers):
        raise refuse("its sliding window exists only in the attention mask")
    return tuple(layers)


def kernel_shapes(module: PreTrainedModel, spec: ModelSpec, options: EngineOptions) -> set[Shape]:
    """The shapes for which the model will launch the kernels."""
    packed = [linear for linear in module.modules() if isinstance(linear, PackedLinear)]
    linears = tuple(sorted({(linear.in_features, len(linear.scales), linear.bias is not None) for linear in packed}))
    rest = spec.frequencies[False].shape[1], options.kv_cache_bits, linears
    return {
        Shape(spec.dtype, layer.heads, layer.kv_heads, layer.head_size, options.block_size, layer.softcap, *rest)
        for layer in spec.layers
    }


def find_frequencies(model: PackedModel, spec: ModelSpec) -> dict[bool, np.ndarray] | None:
    """Each layer's RoPE frequencies; None unless a shift in position turns all keys and leaves the values alone."""
    found = {}
    for long_rope in spec.frequencies:
        layers = _fit_frequencies(model, spec, long_rope)
        if len(layers) < len(spec.layers):
            warnings.warn(
                f"the keys of layer {len(layers)} cannot be re-rotated to another position, "
                "so only exact prefixes will be reused",
                stacklevel=2,
            )
            return None
        found[long_rope] = np.array(layers)
    return found


def _fit_frequencies(model: PackedModel, spec: ModelSpec, long_rope: bool) -> list[np.ndarray]:
    """Each layer's frequencies, up to the first layer that none of the model's fit."""
    count, half = _TURNED_TOKENS, spec.frequencies[long_rope].shape[1]
    shifts = np.minimum([0, 1, 37, 1000], spec.context_length - 1).astype(np.int32).repeat(count)
    tokens = np.resize(np.arange(1, count + 1, dtype=np.int32) * (spec.vocab_size // (count + 1)), len(shifts))
    seen: list[Tensor] = []

    def record(layer: LayerSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        seen.append(torch.stack([k, v]).cpu().double())
        return v.repeat_interleave(layer.heads // layer.kv_heads, dim=1)  # each token sees only itself

    model.trial(record, tokens, shifts, long_rope)
    candidates = [held for held in rope.frequencies(model.module, long_rope) if len(held) == half] + [np.zeros(half)]
    turns = [Frequencies([candidate]).rotation(torch.from_numpy(shifts)).turns[:, 0] for candidate in candidates]
    layers = []
    for kv in seen:
        keys, values = kv[:, :count].repeat(1, len(shifts) // count, 1, 1)
        errors = [float((rotate(keys, turn) - kv[0]).norm()) for turn in turns]
        limits = _KEY_TOLERANCE[spec.dtype] * kv.flatten(1).norm(dim=1)
        if not (min(errors) <= limits[0] and (values - kv[1]).norm() <= limits[1]):
            break
        layers.append(candidates[int(np.argmin(errors))])
    return layers


@torch.inference_mode()
def check_untested(model: PackedModel, pool: KVPool, original: PreTrainedModel) -> None:
    """Refuse an untested architecture unless two packed steps of two sequences match its own forward pass."""
    tokens = np.random.default_rng(0).integers(pool.spec.vocab_size, size=(2, _TRIAL_LENGTH), dtype=np.int32)
    pages = np.arange(2 * -(-_TRIAL_LENGTH // pool.page_size)).reshape(2, -1)
    pool.resize(pages.size)
    for positions in np.split(np.arange(_TRIAL_LENGTH, dtype=np.int32), [_TRIAL_LENGTH - 2]):
        parts = [Rows(text[positions], positions, table.tolist(), 1) for text, table in zip(tokens, pages, strict=True)]
        ours = forward.compute(model, pool, *forward.pack(model, pool, parts)).logits.float().cpu()

    was_training = original.training
    try:
        theirs = original.eval()(torch.from_numpy(tokens).long().to(original.device), use_cache=False).logits
    finally:
        original.train(was_training)
    theirs = theirs[:, -1].float().cpu()
    tolerance = max(_LOGIT_TOLERANCE[pool.spec.dtype], _LOGIT_TOLERANCE.get(original.dtype, 0))
    if not (ours - theirs).std() <= tolerance * theirs.std():
        raise UnsupportedModel(original.config, "on paged attention its logits differ from its own forward pass")
    warnings.warn(
        f"{original.config.model_type} is not a tested architecture. It passed a short trial; "
        "compare some real outputs with transformers' before relying on it",
        stacklevel=2,
    )
