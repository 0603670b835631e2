"""Writes 4-bit checkpoints with autoawq, which the fixture `awq` provides."""

import json
import types

import torch
from safetensors.torch import save_file

from tests.support import tiny

SIZES = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}


@torch.no_grad()
def quantise(awq, model, version="gemm", group=32, skip=()):
    """The checkpoint's tensors and settings. The model is left with the weights that they stand for."""
    for weight in model.cpu().parameters():  # model.half() would round the RoPE frequencies too
        weight.copy_(weight.half())
    tensors = {key: tensor.half() for key, tensor in model.state_dict().items()}
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear) and name != "lm_head" and not name.endswith(skip):
            size = linear.in_features if group == -1 else group
            settings = types.SimpleNamespace(group_size=size, zero_point=True, w_bit=4)
            weight, scales, zeros = awq.quantise(settings, linear.weight)
            steps = (weight / scales.repeat_interleave(size, 1)).round()
            scales = scales.half().float()
            linear.weight.copy_(steps * scales.repeat_interleave(size, 1))
            if version.lower() == "gemm":
                packed = awq.gemm.WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T)
            else:
                packed = awq.gemv.WQLinear_GEMV.from_linear(linear, 4, size, False, scales, zeros)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": tensor.cpu() for key, tensor in packed.state_dict().items()}
    model.to(tiny.DEVICE)
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": group, "version": version, "zero_point": True}


def save(folder, model, tensors, settings, shards=1):
    config = {**model.config.to_dict(), "quantization_config": settings, "use_cache": False, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"do_sample": true}')
    tiny.TOKENIZER.save_pretrained(folder)
    names = ["model.safetensors"] if shards == 1 else [f"model-{n}-of-{shards}.safetensors" for n in range(shards)]
    where = {key: names[index % shards] for index, key in enumerate(tensors)}  # so every module straddles shards
    for name in names:
        save_file({key: tensors[key].clone().contiguous() for key in tensors if where[key] == name}, folder / name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": where}))
    return folder
