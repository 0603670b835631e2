"""Reads a checkpoint, and makes the engine its own copy of a model's module tree."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from kvboost_triton import device as devices
from kvboost_triton.checkpoints import gguf_file, gguf_tokenizer, reader, safetensors_names
from kvboost_triton.checkpoints.quantization_config import Scheme, scheme_of
from kvboost_triton.checkpoints.reader import Checkpoint
from kvboost_triton.hf import files, generation_config, internlm, module_tree, multimodal, skeleton, support
from kvboost_triton.hf import tokenizer as tokenizers
from kvboost_triton.kv.spec import UnsupportedModel
from kvboost_triton.layers.parts import tensors
from kvboost_triton.loading import identity, placement, sharding
from kvboost_triton.options import EngineOptions

# These also hold for what is loaded beside a model: a named tokenizer, a draft model and adapters.
_SHARED_OPTIONS = "cache_dir", "token", "trust_remote_code", "local_files_only"
HUB_OPTIONS = (*_SHARED_OPTIONS, "revision", "subfolder", "gguf_file")
_PATH_OPTIONS = "cache_dir", "subfolder", "gguf_file"


class Loaded(NamedTuple):
    """A model, and where it came from. By default that is the caller."""

    model: PreTrainedModel
    tokenizer: Any = None
    checkpoint: Checkpoint | None = None  # set for a quantised model, which is still empty
    hub: Mapping[str, Any] = {}  # the options for what else is loaded beside it
    owned: bool = False  # nobody but the engine writes to its weights, or minds where they lie
    turn_ends: Sequence[int] = ()  # tokens that end a turn, where neither model nor tokenizer has a place for them
    placeholders: Mapping[int, str] = {}  # of the wrapper, where the model is its text class alone


def _settings(name: str, options: EngineOptions, hub: dict[str, Any]) -> tuple[dict[str, Any], Any, Any]:
    """The config as it is stored, as transformers has it, and how it is quantised."""
    trusted = bool(hub.get("trust_remote_code"))
    hub = {key: value for key, value in hub.items() if key != "trust_remote_code"}
    with files.folder_or_hub(name):
        settings, _ = PreTrainedConfig.get_config_dict(name, **hub)
    if not settings:
        raise files.MissingFolder(f"{name} has no {Path(hub.get('subfolder', ''), 'config.json')}")
    mapped = settings.get("model_type") in internlm.MODEL_TYPES
    config = (
        internlm.llama_config(settings)
        if mapped
        else AutoConfig.from_pretrained(name, trust_remote_code=trusted, **hub)
    )
    support.check_config(config, options.strict)
    quantisation = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
    if not quantisation and (path := files.optional_file(name, "hf_quant_config.json", hub)):
        quantisation = files.read_json(path).get("quantization") or {}
        quantisation = quantisation.get("quant_algo") and quantisation  # without one, only the KV is quantised
    for holder in config, config.get_text_config():
        vars(holder).pop("quantization_config", None)
    return settings, config, scheme_of(quantisation) if quantisation else None


def _dtype(settings: dict[str, Any], scheme: Scheme | None, options: EngineOptions, device: torch.device) -> str:
    if options.dtype or device.type == "cpu":
        return options.dtype or "float32"
    stored = settings.get("dtype") or settings.get("torch_dtype") or ("auto" if not scheme else None)
    if not stored:
        text = settings.get("text_config") or {}
        stored = (
            text.get("dtype")
            or text.get("torch_dtype")
            or ("float16" if scheme and scheme.encoding.zeros else "bfloat16")
        )
    return "float16" if stored == "bfloat16" and (devices.capability(device) or 80) < 80 else stored


def outline(name: str, options: EngineOptions) -> PreTrainedModel:
    """An empty model as it would be on a card: from the weights' headers if they are here, and else from the config."""
    if name.endswith(".gguf"):
        path = Path(files.locate(name))
        return gguf_file.open_checkpoint(
            str(path.parent), options.dtype or "bfloat16", options, {"gguf_file": path.name}
        )[0]
    settings, config, scheme = _settings(name := files.locate(name), options, {})
    dtype = _dtype(settings, scheme, options, torch.device("meta"))
    with torch.device("meta"):
        model = skeleton.build(config, getattr(torch, dtype.replace("auto", "float16")))
    if scheme and Path(name).is_dir() and files.weight_files(name, "model.safetensors", {}):
        safetensors_names.open_checkpoint(name, model, scheme, {}, settings["model_type"] == "internlm2")
    elif scheme:
        _pack_as_configured(model, scheme)
    return model


def _pack_as_configured(model: PreTrainedModel, scheme: Scheme) -> None:
    """Swap in the packed modules that a config leads one to expect."""
    for key, target in reader.targets_of(model).items():
        inputs = (1, *target.shape)[-1]
        group = scheme.encoding.group
        encoding = scheme.encoding._replace(group=group and math.gcd(group, inputs))
        is_projection = "layers." in key and not isinstance(model.get_submodule(target.owner), torch.nn.Embedding)
        if target.packs and is_projection and encoding.suits(inputs) and not scheme.skips(key.removesuffix(".weight")):
            reader.pack(model, target, encoding, scheme.ordered)


def load(
    name: str, options: EngineOptions, hub: Mapping[str, Any], tokenizer: Any = None, is_draft: bool = False
) -> Loaded:
    """Read a model, to the host and in the dtype that it will run in, and its tokenizer.

    `tokenizer` is an object, a name or a path that replaces the model's own.
    A quantised model is still empty: `adopt` reads each tensor straight to its place.
    """
    name = files.locate(name)
    hub = _checked(hub)
    shared = {key: hub[key] for key in _SHARED_OPTIONS if key in hub}
    if isinstance(tokenizer, str | os.PathLike):
        same_repository = {"revision": hub.get("revision")} if tokenizer == name else {}
        tokenizer = tokenizers.load_named(os.fspath(tokenizer), shared | same_repository)
    elif tokenizer is not None:
        tokenizer = tokenizers.usable(tokenizer)

    if "subfolder" in hub and Path(name).exists():
        name = files.locate(Path(name, hub.pop("subfolder")).absolute())
    if name.endswith(".gguf") and Path(name).is_file() and "gguf_file" not in hub:
        hub["gguf_file"] = Path(name).name
        name = str(Path(name).parent)
    if "gguf_file" in hub:
        loaded = _load_gguf(name, options, hub, tokenizer, is_draft)
    else:
        loaded = _load(name, options, hub, tokenizer)
    return loaded._replace(hub=shared, owned=True)


def _checked(hub: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, with `~` expanded in their paths."""
    given = {key: value for key, value in hub.items() if value not in (None, "")}
    for key in given.keys() & _PATH_OPTIONS:
        if not isinstance(given[key], str | os.PathLike):
            raise ValueError(f"{key} must be a path, not {given[key]!r}")
        given[key] = os.path.expanduser(given[key])  # noqa: PTH111 (a string is wanted)
    if not isinstance(given.get("local_files_only", False), bool):
        raise ValueError(f"local_files_only must be True or False, not {given['local_files_only']!r}")
    return given


def _load_gguf(name: str, options: EngineOptions, hub: dict[str, Any], tokenizer: Any, is_draft: bool) -> Loaded:
    model, source, reader = gguf_file.open_checkpoint(name, gguf_file.default_dtype(options), options, hub)
    if tokenizer is None:
        tokenizer = gguf_tokenizer.build(reader, vocabulary_only=is_draft)
    turn_ends = gguf_file.turn_ends(reader)
    if not options.tensor_parallel:
        return Loaded(model, tokenizer, source, turn_ends=turn_ends)
    unpacked = source.unpacked_model(lazily=False)  # tensor parallelism cuts plain tensors
    unpacked.generation_config = model.generation_config
    return Loaded(unpacked, tokenizer, turn_ends=turn_ends)


def _load(name: str, options: EngineOptions, hub: dict[str, Any], tokenizer: Any) -> Loaded:
    if hub.get("local_files_only") and not Path(name).exists():  # transformers would still ask the Hub for an adapter
        name = files.cached_folder(name, "config.json", hub)
        hub = {key: hub[key] for key in hub.keys() & _SHARED_OPTIONS}
    settings, config, scheme = _settings(name, options, hub)
    dtype = _dtype(settings, scheme, options, devices.resolve(options.device))
    if tokenizer is None:
        tokenizer = tokenizers.load(name, hub, config)
    trusted = bool(hub.pop("trust_remote_code", False))
    source = None
    generation = generation_config.stored(name, settings, hub)
    if scheme:
        model = skeleton.skeleton(config, getattr(torch, dtype))
        source = safetensors_names.open_checkpoint(name, model, scheme, hub, settings["model_type"] == "internlm2")
    elif settings.get("model_type") in internlm.MODEL_TYPES:
        with files.naming_damage(name, hub):
            weights = _read_weights(name, hub)
        model = internlm.as_llama(settings, weights, dtype)
    else:
        model = _read_model(name, config, dtype, options, trusted, hub)
    model.generation_config = generation
    return Loaded(model, tokenizer, source, placeholders=multimodal.placeholders(config))


def _read_model(
    name: str, config: PreTrainedConfig, dtype: str, options: EngineOptions, trusted: bool, hub: dict[str, Any]
) -> PreTrainedModel:
    kind = AutoModelForCausalLM
    given = dict[str, Any](trust_remote_code=trusted)
    if not multimodal.needs_model_class(config) and not trusted and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModel(config, "transformers has no class that generates text with it")
    if is_wrapper := multimodal.needs_model_class(config) and not (trusted and hasattr(config, "auto_map")):
        # The towers' weights are part of the name that stored KV goes by, so they are read where there is any.
        kind, given["config"] = multimodal.model_class(config, with_towers=options.has_storage)
        del given["trust_remote_code"]
    with files.naming_damage(name, hub):
        model, report = kind.from_pretrained(
            name, dtype=dtype, output_loading_info=True, generation_config=GenerationConfig(), **given, **hub
        )
    if is_wrapper:
        if any(map(multimodal.is_tower_tensor, report["missing_keys"])):
            multimodal.strip(model)
        for field in "missing_keys", "unexpected_keys":
            report[field] = [key for key in report[field] if not multimodal.is_tower_tensor(key)]
    files.check_tensors(name, model, report)
    return model


def _read_weights(name: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in files.weight_files(name, "model.safetensors", hub):
        weights |= load_file(path)
    for path in () if weights else files.weight_files(name, "pytorch_model.bin", hub):
        weights |= torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not weights:
        raise OSError(f"{name} has neither model.safetensors nor pytorch_model.bin")
    return weights


def check_kind(model: Any) -> None:
    if not isinstance(model, PreTrainedModel) or not hasattr(model, "generate"):
        raise ValueError(
            f"model must be a transformers causal language model, not {type(model).__name__}; "
            "to load one by name, use from_pretrained()"
        )


def adopt(loaded: Loaded, options: EngineOptions) -> placement.Placed:
    """Copy a model's modules and config, and place its weights. Those that are neither moved nor cast stay shared."""
    model = loaded.model
    source = loaded.checkpoint
    if model.config.model_type in internlm.MODEL_TYPES and not isinstance(model, internlm.LlamaForCausalLM):
        original = model
        model = internlm.as_llama(model.config.to_dict(), model.state_dict(), model.dtype)
        model.to(original.device).generation_config = original.generation_config
    support.check_config(model.config, options.strict)
    places = {str(weight.device) for weight in model.parameters()}
    if getattr(model.config, "quantization_config", None):
        raise ValueError("a quantised model has to be loaded by the engine itself, with from_pretrained()")
    if ("meta" in places and not source) or (len(places) > 1 and options.device is None):
        raise ValueError(
            f"the model's weights must be loaded on one device, and they are on {', '.join(sorted(places))}"
        )
    device = devices.resolve(options.device or model.device)
    dtype = getattr(torch, options.dtype) if options.dtype else model.dtype
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(f"dtype must be float16, bfloat16 or float32, and the model's is {dtype}")

    clone = module_tree.clone(model).eval()
    if options.has_storage and not loaded.owned:
        identity.note_departures(clone)
    dropped = multimodal.strip(clone)
    if options.has_storage:
        identity.note_dropped(clone, dropped, dtype)
    multimodal.guard_layer_embeddings(clone)
    with devices.using(device), torch.inference_mode(False), torch.no_grad():
        if options.tensor_parallel:
            sharding.shard(clone, device, quantised=source is not None)
        placed = placement.place(clone, options, device, dtype, source)
        if source and source.is_named_unpacked and options.has_storage:
            identity.note_unpacked(clone, source.read)
    callers = set() if loaded.owned else set(tensors(model))
    return placed._replace(shared=tuple(callers.intersection(tensors(clone))))
