"""Translates transformers' logits processors into the options of the sampling kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

# The processors that the kernel stands in for, in transformers' order, each with its attribute, which is our option.
_ON_THE_KERNEL: dict[type, str | None] = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.SuppressTokensLogitsProcessor: "suppress_tokens",
    transformers.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def kernel_options(processors: Sequence[Any], config: Any, length: int, ends: list[int]) -> dict[str, Any] | None:
    """Return the request options that do what these processors do after a prompt of this length; None if none do."""
    kinds = list(map(type, processors))
    if kinds != [kind for kind in _ON_THE_KERNEL if kind in kinds] or not all(
        _kernel_can_apply(p, length) for p in processors
    ):
        return None
    options: dict[str, Any] = {"min_new_tokens": 0}
    for processor in processors:
        if name := _ON_THE_KERNEL[type(processor)]:
            value = getattr(processor, name)
            if torch.is_tensor(value):
                value = [token for token in value.tolist() if token >= 0]
            options["repetition_penalty" if name == "penalty" else name] = value
        elif processor.eos_token_id.tolist() != ends:
            return None
        else:
            options["min_new_tokens"] = max(options["min_new_tokens"], _least_length(processor) - length)
    return options | {"do_sample": bool(config.do_sample), "max_new_tokens": config.max_length - length}


def penalised(rows: list[list[int]], processors: Sequence[Any]) -> list[list[int]]:
    """Return what the repetition penalty sees of each row, which has the padding in some releases of transformers."""
    skipped = getattr(next(iter(processors), None), "prompt_ignore_length", None)
    starts = torch.as_tensor(0 if skipped is None else skipped).expand(len(rows)).tolist()
    return [row[start:] for row, start in zip(rows, starts, strict=True)]


def _kernel_can_apply(processor: Any, length: int) -> bool:
    """Return whether a processor has none of the settings that the kernel lacks."""
    skipped = getattr(processor, "prompt_ignore_length", None)
    return (
        getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "filter_value", -torch.inf) == -torch.inf
        and getattr(processor, "begin_index", length) == length
        and (skipped is None or bool(torch.as_tensor(skipped).max() <= length))
    )


def _least_length(processor: Any) -> int:
    if isinstance(processor, transformers.MinLengthLogitsProcessor):
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens
