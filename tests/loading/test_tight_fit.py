"""A model that only just fits keeps its graphs and merged projections, and the plan has room for them."""

import weakref

import pytest
import torch

from bench import dry_run, models
from bench.inside import Inside, bare_runner
from bench.models import config_of
from kvboost_triton import KVBoost, StreamingConfig
from kvboost_triton import device as devices
from kvboost_triton.backend import registry
from kvboost_triton.hf import skeleton
from kvboost_triton.hf.skeleton import build
from kvboost_triton.loading import memory, merging, pretrained, sizing, status
from kvboost_triton.loading.placement import Placed
from kvboost_triton.options import EngineOptions
from kvboost_triton.quantised import pack_nibbles
from tests.support import tiny
from tests.support.awq_checkpoints import save

PROMPT = tiny.tokens(5)
QWEN_14B = {"intermediate_size": 13824, "num_hidden_layers": 48}


@pytest.fixture
def gpu_with(monkeypatch):
    """Makes the device a GPU with so many bytes free, which has none of the weights yet."""
    monkeypatch.setattr(devices, "has_own_memory", lambda device: True)
    monkeypatch.setattr(memory, "_is_on_device", lambda model, device: False)
    return lambda free: monkeypatch.setattr(devices, "free_bytes", lambda device: int(free))


@tiny.real_size
@pytest.mark.parametrize(
    ("shape", "changes", "packed", "gib", "embedding_fits"),
    [
        ("Qwen2.5-32B", {}, True, 23, True),
        ("Gemma-2-9B", {}, False, 23, True),
        ("Qwen2.5-32B", QWEN_14B, True, 11.5, True),
        ("Qwen2.5-32B", QWEN_14B, True, 11.4, False),  # 30 MiB short
        ("Qwen2.5-32B", {}, False, 78.6, True),
    ],
)
def test_real_models_with_default_options(shape, changes, packed, gib, embedding_fits, gpu_with, tmp_path):
    config = models.config_of(shape, **changes)
    options = EngineOptions()
    dry_run.write_config(tmp_path, config)
    model = pretrained.outline(str(tmp_path), options) if packed else skeleton.skeleton(config, torch.bfloat16)
    gpu_with(gib * 2**30)
    plan = memory.initial_plan(model, options, tiny.DEVICE, model.dtype)
    assert (plan.streamed, plan.host_embedding_bytes == 0) == ((), embedding_fits)
    assert memory.graph_obstacle(model, options, plan) is None
    assert plan.parts["CUDA graphs"] > 0
    assert plan.device_bytes <= gib * 2**30


@tiny.real_size
@tiny.needs_triton
def test_the_plan_covers_merging_and_the_graphs(tmp_path):
    dry_run.write_checkpoint(tmp_path, models.config_of("Qwen2.5-32B", **QWEN_14B))
    run = dry_run.on_meta(tmp_path, int(11.4 * 2**30), 2048)
    assert run.merged == "96 of 96"
    assert run.plan.parts["CUDA graphs"] / 8 < run.graph_bytes < run.plan.parts["CUDA graphs"] / 2
    assert 0.85 * run.plan.budget < run.peak <= run.plan.device_bytes - run.plan.parts["CUDA graphs"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])  # whose embedding is scaled
def test_what_a_shrinking_gpu_gives_up_and_in_what_order(kind, gpu_with, tmp_path):
    model = tiny.model(kind)
    options = EngineOptions(num_blocks=8, backend="triton")
    free = memory.make_plan(model, options, 4, 1 << 40).device_bytes
    tiny.saved(model, tmp_path)
    for on_host, graphs in (False, True), (True, True), (True, False):
        gpu_with(free)
        with KVBoost.from_pretrained(tmp_path, num_blocks=8, backend="triton") as engine:
            tiny.assert_as_hf(engine.generate(PROMPT, 4), model, PROMPT, 4)
            plan = Inside(engine).plan
            said = Inside(engine).statuses
            assert (plan.host_embedding_bytes > 0, engine.paged_stats()["graph_steps"]) == (on_host, 2 * graphs)
        assert (said["merged projections"].state, said["resident layers"].state) == ("4 of 4", "2 of 2")
        assert ("embedding is on the host" in str(said["resident layers"].cause)) == on_host
        assert ("no memory" in str(said["CUDA graphs"].cause)) != graphs
        free = plan.device_bytes - 1


def test_a_budget_that_moves_nothing_lets_the_caller_change_the_weights(make_engine):
    model = tiny.model("llama")
    engine = make_engine(model, streaming_config=StreamingConfig(1 << 30))
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(2)
    tiny.assert_as_hf(engine.generate(PROMPT, 2), model, PROMPT, 2)


def test_merging_leaves_no_freed_block_with_the_allocator(llama, monkeypatch, tmp_path):
    """The allocator keeps each weight that is let go, until it is told to release them."""
    cached = []
    most = []
    merge = merging.merge

    def watched(model, *rest, **options):
        for weight in model.parameters():
            weakref.finalize(weight.untyped_storage(), cached.append, weight.nbytes)
        return merge(model, *rest, **options)

    def release(device):
        most.append(sum(cached))
        cached.clear()

    loaded = pretrained.Loaded(tiny.model("llama").cpu(), owned=True)  # on a GPU, other parts release memory too
    monkeypatch.setattr(merging, "merge", watched)
    monkeypatch.setattr(devices, "release_cached", release)
    with KVBoost.from_loaded(loaded._replace(tokenizer=tiny.TOKENIZER)) as engine:
        assert (most, cached) == ([4 * 64 * (64 + 32 + 32), 4 * 64 * 2 * 96] * 2, [])
        tiny.assert_as_hf(engine.generate(PROMPT, 2), llama, PROMPT, 2)
    assert tiny.hf_generate(loaded.model, PROMPT, 2) == tiny.hf_generate(llama, PROMPT, 2)


def test_with_no_memory_to_merge_in_the_engine_still_starts(llama, monkeypatch, tmp_path):
    cat = torch.cat

    def only_small(tensors, *rest, **options):
        if tensors[0].shape == llama.model.layers[0].mlp.up_proj.weight.shape:
            raise torch.OutOfMemoryError
        return cat(tensors, *rest, **options)

    monkeypatch.setattr(torch, "cat", only_small)
    with KVBoost.from_pretrained(tiny.saved(llama, tmp_path)) as engine:
        assert Inside(engine).statuses["merged projections"][1:3] == ("2 of 4", "there was no memory to merge them in")
        tiny.assert_as_hf(engine.generate(PROMPT, 2), llama, PROMPT, 2)


def test_loading_under_inference_mode(llama, tmp_path):
    with torch.inference_mode(), KVBoost.from_pretrained(tiny.saved(llama, tmp_path)) as engine:
        assert Inside(engine).statuses["merged projections"].state == "4 of 4"
        tiny.assert_as_hf(engine.generate(PROMPT, 2), llama, PROMPT, 2)


def test_a_pool_that_was_cut_to_fit_is_a_warning():
    model = skeleton.skeleton(models.config_of("Gemma-2-9B"), torch.bfloat16)
    options = EngineOptions()
    plan = memory.make_plan(model, options, 2, 19 << 30)
    said = status.of_layers(options, plan, 42)
    assert (plan.streamed, said.expected) == ((), False)
    assert f"a context past {plan.pages * 16} tokens runs from the host" in said.cause


@pytest.mark.gpu
def test_4_bit_layers_with_merged_projections_and_graphs(tmp_path):
    """The checkpoint is packed here, so that this runs where autoawq is not installed."""
    model = tiny.model("llama", num_hidden_layers=1, num_key_value_heads=1).cpu().requires_grad_(False)
    tensors = dict(model.state_dict())
    for name, linear in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(linear, torch.nn.Linear):
            codes = torch.randint(16, tensors.pop(f"{name}.weight").T.shape, dtype=torch.uint8)
            zeros = torch.randint(6, 10, (len(codes) // 32, linear.out_features), dtype=torch.uint8)
            scales = (0.02 + torch.rand(zeros.shape) / 50).half()
            linear.weight.copy_(
                ((codes.unflatten(0, (-1, 32)).float() - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
            )
            tensors |= {
                f"{name}.qweight": pack_nibbles(codes),
                f"{name}.qzeros": pack_nibbles(zeros),
                f"{name}.scales": scales,
            }
    save(tmp_path, model, tensors, {**dry_run.SETTINGS, "group_size": 32})
    with KVBoost.from_pretrained(tmp_path, dtype="float32", backend="triton", num_blocks=8) as engine:
        tiny.assert_as_hf(engine.generate(PROMPT, 4), model, PROMPT, 4)
        assert (Inside(engine).statuses["merged projections"].state, engine.paged_stats()["graph_steps"]) == (
            "2 of 2",
            2,
        )


@pytest.mark.parametrize(("gib", "batch"), [(2, 32), (12, 128), (80, 256)])
def test_a_share_of_the_gpu_gets_a_pool_and_a_batch_to_match(gib, batch, monkeypatch):
    """SmolLM2-135M in fp32 takes 0.5 GiB, and 45 MiB for 1,024 tokens."""
    monkeypatch.setattr(devices, "has_own_memory", lambda device: True)
    monkeypatch.setattr(devices, "free_bytes", lambda device: gib << 30)
    with torch.device("meta"):
        model = build(config_of("SmolLM2-135M"), torch.float32)
    options = EngineOptions(gpu_memory_utilization=0.9)
    placed = Placed(model, model.device)
    assert sizing.batch_size(model, options, torch.device("cpu")) == batch
    assert sizing.batch_size(model, EngineOptions(), torch.device("cpu")) == 32
    pool = bare_runner(placed, registry.load("torch"), 0).pool
    generous, modest = (
        sizing.complete_plan(placed, pool, one).pages * pool.page_bytes / 2**30 for one in (options, EngineOptions())
    )
    assert 0.9 * gib - 0.6 < generous < 0.9 * gib
    assert modest < 0.5 * gib
