"""install_flash_attention, inside transformers' own forward pass and generate()."""

import dataclasses

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvboost_triton
from kvboost_triton import flash, install_flash_attention, uninstall_flash_attention
from kvboost_triton.backend import registry
from tests.support import tiny

IDS = torch.tensor([tiny.tokens(20, seed) for seed in range(3)], device=tiny.DEVICE)
MASKS = {
    "none": [[1] * 20] * 3,
    "left": [[1] * 20, [0] * 7 + [1] * 13, [0] * 19 + [1]],
    "right": [[1] * 20, [1] * 13 + [0] * 7, [1] * 2 + [0] * 18],
    "holes": [[1, 0] * 10, [1] * 20, [1] * 4 + [0] * 9 + [1] * 7],
}


@pytest.fixture(params=[pytest.param("triton", marks=tiny.needs_kernels), "torch"])
def launches(request, monkeypatch):
    """The kernel's launches; None where the test runs without it."""
    made = []
    chosen = registry.load(request.param)

    def counted(*args, **options):
        made.append(args[0].shape)
        return chosen.paged_attention(*args, **options)

    monkeypatch.setattr(flash, "_ops", lambda device, shape: dataclasses.replace(chosen, paged_attention=counted))
    return made if request.param == "triton" else None


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@torch.no_grad()
def test_padded_batches_stay_right(kind, padding, launches):
    model = tiny.model(kind)
    mask = torch.tensor(MASKS[padding], device=tiny.DEVICE)
    expected = model(IDS, attention_mask=mask).logits
    assert install_flash_attention(model) == 2
    got = model(IDS, attention_mask=mask).logits
    torch.testing.assert_close(got[mask.bool()], expected[mask.bool()], atol=2e-4, rtol=0)
    assert got.isfinite().all()
    if launches is not None:  # a window over gaps is the one thing that the kernel cannot express
        assert len(launches) == (1 if kind == "gemma2" and padding in ("right", "holes") else 2)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "padding"), [("llama", "none"), ("llama", "left"), ("gemma2", "left")])
def test_generate(kind, padding, cache, launches):
    model = tiny.model(kind)
    mask = torch.tensor(MASKS[padding], device=tiny.DEVICE)
    options = {"attention_mask": mask, "max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    expected = model.generate(IDS, **options)
    install_flash_attention(model)
    assert torch.equal(model.generate(IDS, **options), expected)
    assert launches is None or len(launches) == 8


def test_gradients_still_flow():
    model = tiny.model("gemma2")
    weight = model.model.layers[0].self_attn.k_proj.weight
    expected = torch.autograd.grad(model(IDS, labels=IDS).loss, weight)
    install_flash_attention(model)
    torch.testing.assert_close(torch.autograd.grad(model(IDS, labels=IDS).loss, weight), expected)


def test_uninstalling_restores_the_model(make_engine):
    model = tiny.model("llama")
    assert install_flash_attention(model) == install_flash_attention(model)
    with torch.no_grad():
        tiny.assert_as_hf(make_engine(model).generate([1, 2, 3], 2), model, [1, 2, 3], 2)
    for _ in range(2):
        uninstall_flash_attention(model)
        assert model.config._attn_implementation == "eager"


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="RoPE"):
        install_flash_attention(AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", n_layer=1)))


def test_the_tier():
    tier = kvboost_triton.get_flash_attn_tier()
    assert (tier != "vanilla") == kvboost_triton.flash_attention_available() == torch.cuda.is_available()


@torch.no_grad()
def test_a_mask_changed_in_place_and_attention_that_is_not_causal(launches):
    plain = tiny.model("llama")
    model = tiny.model("llama")
    plain.set_attn_implementation("sdpa")
    install_flash_attention(model)
    mask = torch.ones(1, 1, 20, 20, dtype=torch.bool, device=tiny.DEVICE).tril()
    for options in {"attention_mask": mask}, {"attention_mask": mask}, {"is_causal": False}:
        got, expected = (side(IDS[:1], **options).logits[0, 3:] for side in (model, plain))
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)
        mask[..., :3] = False


@pytest.mark.slow  # torch.compile starts a compiler
@tiny.not_simulated("it has no torch.compile")
@torch.no_grad()
def test_under_torch_compile(launches):
    model = tiny.model("llama")
    expected = model(IDS).logits
    install_flash_attention(model)
    torch.testing.assert_close(torch.compile(model, backend="eager")(IDS).logits, expected, atol=2e-4, rtol=0)
