"""Real models' sizes on a GPU with little memory, in dry runs: only the allocations are real."""

import pytest
import torch

from bench import dry_run, models
from bench.inside import Inside
from kvboost_triton import device as devices
from kvboost_triton.loading import memory, pretrained
from kvboost_triton.loading.footprint import WORKSPACE_BYTES
from kvboost_triton.options import EngineOptions
from tests.support import tiny

pytestmark = pytest.mark.simulator


def test_loading_leaves_no_more_holes_than_the_plan_allows(gpu_of):
    gpu_of(8)
    before = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    with models.engine(*models.load("Qwen2.5-3B", tiny.DEVICE)) as engine:
        assert Inside(engine).statuses["merged projections"].state == "72 of 72"
        assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() - before < WORKSPACE_BYTES / 4


def test_auto_also_fills_a_gpu_that_holds_the_model_already(gpu_of):
    gpu_of(8)
    with models.engine(*models.load("Qwen2.5-3B", tiny.DEVICE), gpu_memory_utilization="auto") as engine:
        assert not Inside(engine).plan.is_budgeted
        assert 16 * engine.paged_stats()["num_blocks"] > 14_000


def plan_for(shape, folder, **options):
    dry_run.write_config(folder, models.config_of(shape))
    options = EngineOptions.parse(options)
    model = pretrained.outline(str(folder), options)
    return memory.make_plan(model, options, 2, devices.free_bytes(tiny.DEVICE))


@pytest.mark.parametrize(("shape", "gib", "least_tokens"), [("Llama-3-8B", 8, 9000), ("gpt-oss-20b", 16, 20_000)])
def test_a_server_on_a_tight_gpu_gives_its_pool_what_is_free(shape, gib, least_tokens, gpu_of, tmp_path):
    gpu_of(gib)
    plan = plan_for(shape, tmp_path, gpu_memory_utilization="auto")
    assert (plan.short, 16 * plan.pages > least_tokens) == (False, True)
    assert 0 <= plan.budget - plan.device_bytes < 4 << 20
    assert 16 * plan_for(shape, tmp_path, gpu_memory_utilization=0.9).pages == 4096  # as the caller has asked


def test_a_server_on_a_roomy_gpu_leaves_a_tenth(gpu_of, tmp_path):
    gpu_of(24)
    plan = plan_for("Llama-3-8B", tmp_path, gpu_memory_utilization="auto")
    assert plan.device_bytes / plan.budget == pytest.approx(0.9, abs=0.001)


def test_a_32b_model_on_8_gib_keeps_a_quarter_of_its_layers(gpu_of, tmp_path):
    gpu_of(8)
    plan = plan_for("Qwen2.5-32B", tmp_path)
    assert (plan.layers - len(plan.streamed), plan.layers) == (15, 64)
