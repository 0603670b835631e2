"""Quantised checkpoints of tiny models. compressed-tensors encodes and decodes, and transformers runs the result."""

import json
import re

import numpy as np
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support import tiny

GROUP = 32
_GROUPS = {"strategy": "group", "group_size": GROUP}
_BLOCKS = {"block_structure": [GROUP, GROUP]}
_PROJECTION = re.compile(r"layers\.\d+\.(?!.*(router|\.gate\.|_gate\.|conv1d|conv\.conv)).*weight$")
_STACK = re.compile(r"(.*)\.(?:experts\.(gate_up|down)_proj(_bias)?|(in|out)put_linear\.weight)$")


def scheme(preset, **changes):
    found = quantization.preset_name_to_scheme(preset, ["Linear"])
    return found.model_copy(update={"weights": found.weights.model_copy(update=changes)})


class Compressed:
    """Called with a matrix, it returns the stored tensors and the weights that they stand for."""

    def __init__(self, form, preset, **changes):
        self.scheme = scheme(preset, **changes)
        groups = {"all": self.scheme.model_dump(mode="json")}
        self.settings = {"quant_method": "compressed-tensors", "format": f"{form}-quantized", "config_groups": groups}

    @torch.no_grad()
    def __call__(self, weight):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        arguments = self.scheme.weights
        linear.weight.copy_(weight)
        quantization.initialize_module_for_quantization(linear, self.scheme)
        largest = weight.abs().max()
        top = largest * (1 - torch.rand(linear.weight_scale.shape, generator=torch.Generator().manual_seed(0)) / 2)
        if (whole := getattr(linear, "weight_global_scale", None)) is not None:
            whole.copy_(generate_gparam(-largest[None], largest[None]).log2().floor().exp2())  # it decodes in bf16
        scales, zeros = calculate_qparams(-top * 0.8, top, arguments, whole)
        linear.weight_scale.copy_(scales)
        linear.weight_zero_point.copy_(zeros)
        compress_module(linear)
        stored = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        return stored, linear.weight.float()


class Respelt:
    """Another library's names for the same numbers."""

    def __init__(self, source, settings, change):
        self.source = source
        self.settings = settings
        self.change = change

    def __call__(self, weight):
        stored, plain = self.source(weight)
        return self.change(stored), plain


class Ordered:
    """The inputs are grouped in an order that depends on their number alone, as it does on their activations."""

    def __init__(self, source):
        self.source = source
        self.settings = source.settings

    def __call__(self, weight):
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        (stored, plain) = self.source(weight[:, order])
        back = order.argsort()
        stored["weight_packed"] = pack_to_int32(unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, back], 4)
        return stored | {"weight_g_idx": (back // GROUP).int()}, plain[:, back]


def _as_gptq(bits, less):
    def words(values, taken=0):  # along the last axis, the first in the lowest bits
        parts = (values.numpy().astype(np.int64) + (1 << bits - 1)).reshape(len(values), -1, 32 // bits) - taken
        return torch.from_numpy((parts << bits * np.arange(32 // bits)).sum(-1).astype(np.int32))

    def change(stored):
        (outputs, inputs) = stored["weight_shape"].tolist()
        groups = stored["weight_scale"].shape[1]
        codes = unpack_from_int32(stored["weight_packed"], bits, (outputs, inputs))
        zeros = unpack_from_int32(stored["weight_zero_point"], bits, (outputs, groups), packed_dim=0).T
        zeros = torch.nn.functional.pad(zeros, (0, -outputs % (32 // bits)))
        index = stored.get("weight_g_idx", torch.arange(inputs, dtype=torch.int32) // GROUP)
        return {
            "qweight": words(codes).T,
            "qzeros": words(zeros, less),
            "scales": stored["weight_scale"].T,
            "g_idx": index,
        }

    return change


def _as_awq(stored):
    def words(values):  # along the outputs, the even ones in the low half
        parts = (values.numpy().astype(np.int64) + 8).reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return torch.from_numpy((parts << 4 * np.arange(8)).sum(-1).astype(np.int32))

    (outputs, inputs) = stored["weight_shape"].tolist()
    groups = stored["weight_scale"].shape[1]
    codes = unpack_from_int32(stored["weight_packed"], 4, (outputs, inputs))
    zeros = unpack_from_int32(stored["weight_zero_point"], 4, (outputs, groups), packed_dim=0)
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": stored["weight_scale"].T}


def _as_modelopt(stored):
    inverse = 1 / stored["weight_global_scale"][0]
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": inverse,
        "input_scale": inverse,
    }


def _as_modelopt_mxfp4(stored):
    return {"weight": stored["weight_packed"], "weight_scale": stored["weight_scale"]}


def _as_modelopt_int8(stored):
    return {"weight": stored["weight"], "weight_scale": stored["weight_scale"].flatten()}


def _as_fp8(stored):
    return {
        "weight": stored["weight"],
        "weight_scale_inv": stored["weight_scale"].squeeze(0)
        if stored["weight_scale"].ndim < 2
        else stored["weight_scale"],
    }


_INT4, _INT8 = (Compressed("pack", "W4A16_ASYM", num_bits=bits, **_GROUPS) for bits in (4, 8))
_FP8 = Compressed("float", "FP8")
_FP8_BLOCK = Compressed("float", "FP8_BLOCK", **_BLOCKS)
_NVFP4 = Compressed("nvfp4-pack", "NVFP4")
_W8A8 = Compressed("int", "W8A8")
_MXFP4 = Compressed("mxfp4-pack", "MXFP4A16")
_GPTQ, _ROUNDED = ({"quant_method": name, "bits": 4, "group_size": GROUP} for name in ("gptq", "auto-round"))
# Each with the layout that it is kept in.
FORMATS = {
    "W4A16": (_INT4, "int4"),
    "W4A16, symmetric": (Compressed("pack", "W4A16", **_GROUPS), "int4"),
    "W4A16, actorder": (Ordered(_INT4), "int4"),
    "W8A16": (_INT8, "int8"),
    "W8A8": (_W8A8, "int8"),
    "W8A8, asymmetric": (Compressed("int", "W8A8", symmetric=False), "int8"),
    "FP8 by tensor": (_FP8, "fp8"),
    "FP8 by channel": (Compressed("float", "FP8_DYNAMIC"), "fp8"),
    "FP8 by block": (_FP8_BLOCK, "fp8"),
    "NVFP4": (_NVFP4, "fp4"),
    "MXFP4": (_MXFP4, "fp4"),
    "transformers' FP8": (
        Respelt(_FP8_BLOCK, {"quant_method": "fp8", "weight_block_size": [GROUP] * 2}, _as_fp8),
        "fp8",
    ),
    "transformers' FP8 by tensor": (Respelt(_FP8, {"quant_method": "fp8"}, _as_fp8), "fp8"),
    "ModelOpt FP8": (Respelt(_FP8, {"quant_method": "modelopt", "quant_algo": "FP8"}, dict), "fp8"),
    "ModelOpt NVFP4": (Respelt(_NVFP4, {"quant_algo": "NVFP4"}, _as_modelopt), "fp4"),
    "ModelOpt W8A16": (Respelt(_W8A8, {"quant_algo": "W8A16"}, _as_modelopt_int8), "int8"),
    "ModelOpt MXFP4": (Respelt(_MXFP4, {"quant_algo": "MXFP4"}, _as_modelopt_mxfp4), "fp4"),
    "ModelOpt W4A8 MXFP4": (Respelt(_MXFP4, {"quant_algo": "W4A8_MXFP4_FP8"}, _as_modelopt_mxfp4), "fp4"),
    "ModelOpt MXFP8": (Respelt(Compressed("mxfp8", "MXFP8A16"), {"quant_algo": "MXFP8"}, dict), "fp8"),
    "AWQ": (Respelt(_INT4, _GPTQ | {"quant_method": "awq", "version": "gemm", "zero_point": True}, _as_awq), "int4"),
    "GPTQ": (Respelt(_INT4, _GPTQ, _as_gptq(4, 1)), "int4"),
    "GPTQ v2": (Respelt(_INT4, _GPTQ | {"checkpoint_format": "gptq_v2"}, _as_gptq(4, 0)), "int4"),
    "GPTQ, desc_act": (Respelt(Ordered(_INT4), _GPTQ | {"desc_act": True}, _as_gptq(4, 1)), "int4"),
    "GPTQ in 8 bits": (Respelt(_INT8, _GPTQ | {"bits": 8}, _as_gptq(8, 1)), "int8"),
    "AutoRound": (Respelt(_INT4, _ROUNDED | {"packing_format": "auto_round:auto_gptq"}, _as_gptq(4, 1)), "int4"),
    "AutoRound's own": (Respelt(_INT4, _ROUNDED | {"packing_format": "auto_round"}, _as_gptq(4, 0)), "int4"),
}


def _matrices(key, tensor, kind):
    """Views of the matrices in a stored tensor, by name. Stacked experts are taken apart, as quantisers do."""
    if not (found := _STACK.match(key)) or (tensor.ndim < 3 and not found[3]):
        return {key: tensor}
    stack = tensor.mT if kind.startswith(("gpt_oss", "llama4")) and not found[3] else tensor
    field = "bias" if found[3] else "weight"
    parts = {"down": stack}
    if found[2] == "gate_up" or found[4] == "in":
        parts = dict(
            zip(
                ("gate", "up"), (stack[:, ::2], stack[:, 1::2]) if kind == "gpt_oss" else stack.chunk(2, 1), strict=True
            )
        )
    return {
        f"{found[1]}.experts.{number}.{name}_proj.{field}": one
        for name, part in parts.items()
        for number, one in enumerate(part)
    }


def write(folder, tensors, settings):
    """Put these tensors and this quantization_config into a saved model's folder."""
    save_file(
        {key: tensor.clone().contiguous() for key, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def save(model, folder, form):
    """Write a quantised checkpoint. Returns transformers' model with the weights that it stands for."""
    quantiser = FORMATS[form][0]
    stored = {}
    plain = {key: tensor.clone() for key, tensor in load_file(tiny.saved(model, folder) / "model.safetensors").items()}
    for whole, tensor in plain.items():
        for key, matrix in _matrices(whole, tensor, model.config.model_type).items():
            if matrix.ndim == 2 and _PROJECTION.search(key) and matrix.shape[1] % GROUP == 0 and "vis" not in key:
                fields, weights = quantiser(matrix)
                stored |= {key.removesuffix("weight") + name: part for name, part in fields.items()}
                matrix.copy_(weights)
            else:
                stored[key] = matrix
    theirs = type(model).from_pretrained(write(folder, plain, None), dtype=torch.float32, attn_implementation="eager")
    for weight in theirs.parameters():  # it may have mapped the file
        weight.data = weight.data.clone()
    for buffer in theirs.buffers():
        buffer.data = buffer.data.clone()
    write(folder, stored, quantiser.settings)
    return theirs.to(tiny.DEVICE)
