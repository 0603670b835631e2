"""Which of transformers' causal language models the engine gets right, each as a tiny model with random weights.

A type that is right here belongs in `hf/model_types.py`. The run fails if an answer is wrong.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench import models
from bench.inside import Inside
from bench.timing import Row
from kvboost_triton.engine import KVBoost
from kvboost_triton.hf import skeleton, support
from kvboost_triton.kv.spec import UnsupportedModel

VOCABULARY = 300
MAX_PARAMETERS = 30e6
TOLERANCE = 1e-3  # of the logits' spread
# Each is set where a config has it. Windows and chunks are short, so that prompts cross them.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    1024: "max_position_embeddings",
    96: "intermediate_size intermediate_size_mlp ffn_hidden_size ffn_dim dense_intermediate_size",
    48: "attention_chunk_size floor_scale",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank",
    24: "sliding_window",
    16: "qk_nope_head_dim v_head_dim",
    8: "qk_rope_head_dim hidden_size_per_layer_input laurel_rank",
    4: "num_hidden_layers num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    0: "pad_token_id num_kv_shared_layers",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--types", nargs="+", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), metavar="TYPE")


def _shrunk(config: PreTrainedConfig, head_size: int, fills_gaps: bool) -> dict[str, Any]:
    """Return the settings that make a config's model tiny."""
    if (text := config.get_text_config()) is not config and hasattr(config, "text_config"):
        return {"text_config": {"model_type": text.model_type, **_shrunk(text, head_size, fills_gaps)}}
    usual = config.to_dict()
    is_latent = hasattr(config, "kv_lora_rank")
    sizes = {name: size for size, names in _SMALL.items() for name in names.split()} | {"hidden_size": 4 * head_size}
    sizes |= {"num_key_value_heads": 4} if is_latent else {"num_key_value_heads": 2, "head_dim": head_size}
    named = {config.attribute_map.get(name, name): size for name, size in sizes.items()}
    return {name: size for name, size in named.items() if name in usual and (fills_gaps or usual[name] is not None)}


@torch.no_grad()
def enliven(model: Any) -> Any:
    """Give a model weights under which every key, bias and sink changes the logits."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, hollow in list(module.named_parameters(recurse=False)):
            weight = torch.randn(hollow.shape, generator=generator)
            if hollow.ndim > 1 and "bias" not in name:
                weight *= 0.3 if isinstance(module, nn.Embedding) else hollow.shape[-1] ** -0.5
            elif name == "A_log":  # so that a recurrent state lasts
                weight = weight / 2 - 3
            elif name != "sinks":
                weight = weight / 10 + (0 if "bias" in name else 1)
            setattr(module, name, nn.Parameter(weight, requires_grad=False))
    model.tie_weights()
    return model


def build(model_type: str) -> Any:
    """Build a tiny model of a type.

    Some need wider heads for their RoPE, and some need values where their config has None.
    """
    kind = CONFIG_MAPPING[model_type]
    error = Exception()
    for head_size, fills_gaps in itertools.product((16, 128), (False, True)):
        try:
            config = kind(**_shrunk(kind(), head_size, fills_gaps))
            config._attn_implementation = "eager"
            model = skeleton.skeleton(config, torch.float32)
            if model.num_parameters() > MAX_PARAMETERS:
                raise ValueError("it does not become small")
            with torch.no_grad():
                enliven(model)(torch.ones((1, 3), dtype=torch.long), use_cache=False)
            return model
        except Exception as failure:  # any model's code
            error = failure
    raise error


@torch.no_grad()
def worst_error(engine: KVBoost, model: Any) -> float:
    """Return the worst error of cold, continued and batched answers, as a share of the logits' spread.

    It raises if nothing is reused.
    """
    text, other = np.random.default_rng(0).integers(5, 250, (2, 130)).tolist()
    prompts = [text, text[:101] + other[:30], other[:70], text[:40] + other[:9]]
    if Inside(engine).runner.spec.states:  # a recurrent model pays for a branch once
        engine.generate_batch([text, text[:101] + other[40:70], text[:40] + other[40:70]], 1)
        engine.generate(text[:101] + other[70:], 1)
    results = [
        engine.generate(text, 4, logprobs=0),
        *engine.generate_batch(prompts[1:], 4, logprobs=0),
    ]
    if [result.cached_tokens for result in results[1:]] != [101, 0, 40]:
        raise RuntimeError("a prefix was not reused")
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        answer = result.output_token_ids
        logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -len(answer) :].float()
        chosen = logits.log_softmax(-1)[range(len(answer)), answer] - torch.tensor(
            [one.logprob for one in result.logprobs or ()]
        )
        errors.append(
            torch.cat([chosen, torch.as_tensor(result.first_token_logits) - logits[0]]).abs().max() / logits.std()
        )
    return float(torch.stack(errors).max().nan_to_num(torch.inf))


def examine(model_type: str) -> Row:
    """Try one model type. It is right, wrong, refused, failed (with another error than a refusal) or not built."""

    def row(outcome: str, cause: object = "", **found: Any) -> Row:
        details = {"by default": None, "moved text": None, "error": None, **found}
        return {"type": model_type, "outcome": outcome, **details, "cause": " ".join(str(cause).split())[-90:]}

    with warnings.catch_warnings(action="ignore"):
        try:
            model = build(model_type)
        except Exception as error:
            return row("not built", repr(error))
        options = {"device": "cpu", "chunk_size": 32, "num_blocks": 64, "prefill_chunk_size": 60, "strict": False}
        try:
            with KVBoost(model, models.byte_tokenizer(), **options) as engine:
                worst = worst_error(engine, model)
                moves = Inside(engine).runner.spec.can_rerotate_keys
        except UnsupportedModel as error:
            return row("refused", str(error).partition(": ")[2])
        except Exception as error:
            return row("failed", repr(error))
    found = {"by default": support.is_accepted(model.config), "moved text": moves, "error": worst}
    return row("right" if worst <= TOLERANCE else "wrong", **found)


def run(arguments: argparse.Namespace, device: torch.device) -> tuple[str, Iterator[Row]]:
    def rows() -> Iterator[Row]:
        logging.getLogger("kvboost_triton").setLevel(logging.ERROR)
        wrong = []
        for model_type in arguments.types:
            yield (row := examine(model_type))
            wrong += [model_type] if row["outcome"] == "wrong" else []
        if wrong:
            raise RuntimeError(f"wrong answers from {', '.join(wrong)}")

    return "Tiny random models in fp32 on the CPU, against transformers' eager forward pass", rows()
