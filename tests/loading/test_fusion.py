"""Which modules are fused at load, and that fusion changes no answer."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from bench.inside import Inside, bare_runner
from kvboost_triton.backend import registry
from kvboost_triton.layers.linear import on_cpu
from kvboost_triton.loading import fusion, merging, placement, pretrained
from kvboost_triton.loading.identity import identify
from kvboost_triton.loading.prepare import prepare
from kvboost_triton.model.step import ScheduledSequence
from kvboost_triton.options import EngineOptions
from tests.simulator import counts
from tests.support import families, tiny

PROMPT = tiny.tokens(40)

SUMS = {"phi": 0, "stablelm": 0, "olmo2": 1, "granite": 0}  # with no RMSNorm behind them, or with a scaled block


def unfused(model, **options):
    return bare_runner(placement.adopt(pretrained.Loaded(model), EngineOptions(**options)), registry.load("torch"), 0)


def fuse(runner):
    return fusion.install(runner.model, runner.spec, runner.pool.ops)


@pytest.mark.parametrize("kind", families.matrix(tiny.ARCHITECTURES))
def test_what_is_fused_and_that_it_changes_nothing(kind, make_engine):
    model = tiny.varied(kind)
    norms = sum("RMSNorm" in type(module).__name__ for module in model.modules())
    gated = 0 if kind in ("phi", "mixtral", "qwen3_moe") else 2
    for dtype in "float32", "bfloat16":
        _, state, cause, _ = fuse(unfused(model, dtype=dtype))
        assert (state, cause) == (
            f"{norms} norms, {gated} activations, {1 if kind == 'smollm3' else 2} RoPEs, {SUMS.get(kind, 4)} sums",
            "",
        )
    engine = make_engine(copy.deepcopy(model).double(), dtype="float32")  # its weights are its own, and so are merged
    assert any(hasattr(module, "merged_into") for module in Inside(engine).module.modules()) == (kind != "phi3")
    tiny.assert_as_hf(engine.generate(PROMPT, 4), model, PROMPT, 4)


def test_modules_that_only_look_alike_are_left_alone(make_engine):
    model = tiny.varied("llama")
    first, second = model.model.layers

    class OtherRMSNorm(type(first.input_layernorm)):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    class Clamped(type(first.mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    first.input_layernorm.__class__ = OtherRMSNorm
    first.mlp.__class__ = Clamped
    second.mlp.act_fn = torch.nn.ReLU()
    _, state, cause, _ = fuse(unfused(model))
    assert state == "4 norms, 0 activations, 2 RoPEs, 4 sums"
    assert set(cause.split("; ")) == {
        f"1 {name} failed its self-test" for name in ("OtherRMSNorm", "Clamped", "LlamaMLP")
    }
    tiny.assert_as_hf(make_engine(model).generate(PROMPT, 4), model, PROMPT, 4)


def test_an_mlp_that_overflows_on_the_self_tests_large_rows_is_still_fused():
    model = tiny.varied("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 3000
    assert fuse(unfused(model, dtype="float16"))[1:3] == ("5 norms, 2 activations, 2 RoPEs, 4 sums", "")


def test_ropes_self_test_goes_through_the_operation_that_will_run():
    runner = unfused(tiny.varied("llama"))
    rope_write = runner.pool.ops.rope_write
    wrong = dataclasses.replace(runner.pool.ops, rope_write=lambda *args: -rope_write(*args))
    assert " 0 RoPEs" in fusion.install(runner.model, runner.spec, wrong).state


def test_a_blocks_output_that_is_used_twice_is_summed_as_before(make_engine):
    model = tiny.varied("llama")

    class Echoing(type(model.model.layers[0])):
        def forward(self, x, **named):
            attended = self.self_attn(self.input_layernorm(x), **named)[0]
            return (x := x + attended) + self.mlp(self.post_attention_layernorm(x)) * attended

    model.model.layers[0].__class__ = Echoing
    assert fuse(unfused(model)).state.endswith(" 2 sums")
    result = make_engine(model).generate(PROMPT, 1)
    torch.testing.assert_close(
        torch.from_numpy(result.first_token_logits), tiny.hf_logits(model, PROMPT), atol=2e-4, rtol=0
    )


def test_rope_on_neighbouring_channels_is_left_alone():
    status = fuse(unfused(tiny.model("cohere"), strict=False))
    assert " 0 RoPEs" in status.state
    assert "RoPE is not applied" in status.cause


def test_the_callers_model_and_the_identity_on_disk_stay_as_they_were():
    model = tiny.varied("qwen2")
    before = [type(module) for module in model.modules()], [weight.data_ptr() for weight in model.parameters()]
    assert prepare(pretrained.Loaded(model), EngineOptions(num_blocks=1)).statuses[3].state == "0 of 4"
    runner = unfused(model, dtype="bfloat16")
    identity = identify(runner, 128)
    assert merging.merge(runner.model.module, tiny.DEVICE, (), streams=False).state == "4 of 4"
    assert fuse(runner).state == "5 norms, 2 activations, 2 RoPEs, 4 sums"
    assert identify(runner, 128) == identity
    assert (
        [type(module) for module in model.modules()],
        [weight.data_ptr() for weight in model.parameters()],
    ) == before


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("kind", "unmerged", "merged"),
    [("llama", 13, 10), ("qwen2", 13, 10), ("qwen3", 13, 10), ("gemma2", 15, 12), ("phi3", 9, 9)],
)
@pytest.mark.parametrize("cast", [False, True])
def test_the_launches_of_a_layers_decode(kind, unmerged, merged, cast):
    ours = []
    theirs = []
    for layers in 1, 2:
        changes = {"layer_types": ["full_attention"] * layers} if "layer_types" in tiny.ARCHITECTURES[kind] else {}
        model = tiny.model(kind, num_hidden_layers=layers, **changes)
        loaded = pretrained.Loaded(model if cast else model.half())
        runner = prepare(
            loaded, EngineOptions(dtype="float16", backend="triton", cuda_graphs=False, num_blocks=64)
        ).runner
        one = np.array([600], dtype=np.int32)
        cache = DynamicCache()
        runner.pool.groups[0].pages.zero_()
        with torch.inference_mode():
            model.half()(torch.tensor([PROMPT], device=tiny.DEVICE), None, None, cache)
            with counts.counting() as counted:
                model(torch.tensor([[5]], device=tiny.DEVICE), None, None, cache)
            theirs.append(counted.total("operator"))
            with counts.counting() as counted:
                runner.forward([ScheduledSequence(one % 9, one, range(64), 1)])
            ours.append(counted.total("operator") + counted.total("launch"))
    assert ours[1] - ours[0] == (merged if cast else unmerged) <= (theirs[1] - theirs[0]) / 2


@pytest.mark.parametrize("rows", [1, 3, 4, 64, 65])
def test_each_of_the_cpus_products_is_a_linear_layer(rows, monkeypatch):
    monkeypatch.setattr("kvboost_triton.layers.linear._IS_INTEL_CPU", False)
    layer = torch.nn.Linear(256, 512)
    x = torch.randn(1, rows, 512)[..., ::2]
    with torch.inference_mode():
        torch.testing.assert_close(on_cpu(layer, x), layer(x))
