"""What the compiler makes of the kernels for each card. None of this needs the card."""

import json
import os
import subprocess
import sys

import pytest

from tests.tiny import needs_triton

KERNELS = {
    "_attention",
    "_attention_decode",
    "_merge",
    "_kv_write",
    "_paged_gather",
    "_deviation",
    "_attention_mass",
    "_kivi",
}


@needs_triton
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 120])
def test_real_shapes_compile_well_and_only_at_start_up(arch):
    from tests.kernels.machine_code import SHARED_BYTES

    command = [sys.executable, "-m", "tests.kernels.real_shapes", str(arch)]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True)
    report = json.loads(output.splitlines()[-1])
    assert len(report) == 3
    for model, found in report.items():
        assert found["compiled_late"] == [], model
        assert {kernel["name"] for kernel in found["kernels"]} == KERNELS
        for kernel in found["kernels"] + found["variants"]:
            where = f"{model}: {kernel}"
            assert kernel["spilled"] == 0, where
            assert kernel["shared"] <= SHARED_BYTES[arch], where
            assert kernel["wide_loads"] > 0, where
            assert kernel["narrow_loads"] == 0, where
            if kernel["name"].startswith("_attention"):
                assert kernel["products"] > 0, where
            if (arch, kernel["name"]) == (86, "_attention") and model != "Gemma-2-9B":  # head size 128
                assert kernel["per_product"] <= 6, where
