"""What the compiler makes of the kernels for each GPU. None of this needs the GPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.tiny import needs_triton

KERNELS = {
    "_attention",
    "_attention_decode",
    "_merge",
    "_kv_write",
    "_rope_write",
    "_rms_norm",
    "_gated_activation",
    "_paged_gather",
    "_deviation",
    "_checksum",
    "_attention_mass",
    "_kivi",
    "_sample_scores",
    "_sample_draw",
}
CHOOSING = {"_repair_inputs", "_repair_smooth", "_repair_choose"}  # of one number a token, at any alignment
PARTS = "attention", "awq", "families", "layouts", "recurrent"
# All of them take several minutes a GPU.
EACH_KERNEL = "attention:Llama-3-8B", "awq:Qwen2.5-3B", "layouts:Qwen3.6-35B-A3B,gpt-oss-20b", "recurrent"


def check_every_kernel(arch, report):
    from tests.kernels.machine_code import SHARED_BYTES, TENSOR_MEMORY_COLUMNS

    for model, found in report.items():
        assert found["compiled_late"] == [], model
        for kernel in found["kernels"] + found.get("variants", []):
            where = f"{model}: {kernel}"
            assert kernel["spilled"] == 0, where
            assert kernel["shared"] <= SHARED_BYTES[arch], where
            assert kernel["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, where
            assert kernel["wide_loads"] > 0 or kernel["name"] in CHOOSING | {"_experts_sort", "_slots_assign"}, where


def check_awq(arch, report):
    for model, found in report.items():
        assert {kernel["name"] for kernel in found["kernels"]} == {
            "_quantised_matmul",
            "_add_splits",
            "_unpack_weights",
        }
        gemv = set() if arch in (80, 90, 100) else {1}  # which skips the tensor cores
        assert {kernel["rows"] for kernel in found["kernels"]} == {None, 16, 64} | gemv
        for kernel in found["kernels"]:
            assert kernel["narrow_codes"] == 0, f"{model}: {kernel}"
            assert (kernel["products"] > 0) == (kernel["rows"] in (16, 64))
            if (arch, kernel["rows"]) == (86, 16):
                assert kernel["per_product"] <= 14, f"{model}: {kernel}"


def check_attention(arch, report):
    for model, found in report.items():
        assert {kernel["name"] for kernel in found["kernels"]} == KERNELS | CHOOSING
        for kernel in found["kernels"] + found["variants"]:
            where = f"{model}: {kernel}"
            assert kernel["narrow_loads"] == 0, where
            if kernel["name"].startswith("_attention"):
                assert kernel["products"] > 0, where
            if (arch, kernel["name"]) == (86, "_attention") and model != "Gemma-2-9B":  # head size 128
                assert kernel["per_product"] <= 6, where


def check_families(arch, report):
    for model, found in report.items():
        names = {kernel["name"] for kernel in found["kernels"]}
        assert names >= {"_attention", "_attention_mass", "_kv_write", "_paged_gather", "_kivi"}
        assert (names >= {"_experts_sort", "_experts_product", "_experts_sum"}) == (model != "Gemma-4-31B")
        for kernel in found["kernels"] + found["variants"]:
            assert kernel["narrow_loads"] == 0, f"{model}: {kernel}"
            if kernel["name"].startswith(("_attention", "_experts_product")):
                assert kernel["products"] > 0, f"{model}: {kernel}"


def check_recurrent(arch, report):
    for model, found in report.items():
        names = {kernel["name"] for kernel in found["kernels"]}
        assert names == {"_causal_conv", "_scan_step", "_scan_chunks", *["_delta_invert"] * model.startswith("Qwen")}
        for kernel in found["kernels"]:
            assert (kernel["products"] > 0) == (kernel["name"] in ("_scan_chunks", "_delta_invert")), (
                f"{model}: {kernel}"
            )


def check_layouts(arch, report):
    for model, found in report.items():
        products = [
            kernel for kernel in found["kernels"] if kernel["name"] in ("_quantised_matmul", "_experts_product")
        ]
        assert len(products) == (8 if model == "Llama-3-8B" else 2)
        for kernel in products:
            assert kernel["products"] > kernel["narrow_codes"] == 0, f"{model}: {kernel}"


@needs_triton
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120], ids="sm_{}".format)
def test_launches_at_real_shapes(arch, triton_folder, request):
    parts = PARTS if request.config.getoption("slow") else EACH_KERNEL
    command = [sys.executable, "-m", "tests.kernels.real_shapes", str(arch), *parts]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | ({"PYTHONPATH": triton_folder} if triton_folder else {})
    reports = json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])
    assert reports.pop("triton").startswith(triton_folder or "")
    assert sum(map(len, reports.values())) == (15 if parts is PARTS else 6)
    for part, report in reports.items():
        check_every_kernel(arch, report)
        globals()[f"check_{part}"](arch, report)
