"""Nothing slows down silently: at its start an engine says what is on, and why anything is off."""

import logging
import re

import pytest
import torch
from transformers.models.llama import modeling_llama

from bench import dry_run, models
from kvboost_triton import KVBoost, SpeculativeConfig, StreamingConfig
from kvboost_triton import device as devices
from kvboost_triton.cli import main
from kvboost_triton.layers import fused
from kvboost_triton.loading import fusion
from tests.support import families, tiny

FEATURES = ["kernels", "CUDA graphs", "fused modules", "merged projections", "resident layers"]


def lines(text):
    return dict(re.findall(rf"^  ({'|'.join(FEATURES)}|experts)  +(\D.*|\d+ .*)$", text.split("\n\n")[0], re.M))


@pytest.fixture
def started(caplog, tmp_path):
    """Starts an engine, from a folder or on the caller's model, and returns the level and lines of what it logs."""

    def start(model, from_folder=True, **options):
        with caplog.at_level(logging.INFO, "kvboost_triton"):
            if from_folder:
                KVBoost.from_pretrained(tiny.saved(model, tmp_path), num_blocks=8, **options).close()
            else:
                KVBoost(model, tiny.TOKENIZER, num_blocks=8, **options).close()
        (record,) = [record for record in caplog.records if record.name == "kvboost_triton"]
        found = lines(record.message)
        assert [name for name in found if name != "experts"] == FEATURES
        return record.levelname, found

    return start


@pytest.mark.gpu
def test_with_everything_on(llama, started):
    level, found = started(llama, backend="triton")
    assert found.pop("kernels").startswith("Triton")
    assert (level, *found.values()) == ("INFO", "on", "5 norms, 2 activations, 2 RoPEs, 4 sums", "4 of 4", "2 of 2")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "options", "level", "feature", "said"),
    [
        ("llama", {"backend": "torch"}, "INFO", "kernels", "plain PyTorch: backend is torch"),
        ("llama", {"cuda_graphs": False}, "INFO", "CUDA graphs", "off: cuda_graphs is off"),
        ("mixtral", {}, "INFO", "experts", "2 layers grouped"),
        ("llama", {"streaming_config": StreamingConfig(None, 1)}, "WARNING", "resident layers", "1 of 2: .*PCIe"),
        (
            "llama",
            {"streaming_config": StreamingConfig(None, 1)},
            "WARNING",
            "merged projections",
            "0 of 4: .*streamed",
        ),
    ],
)
def test_what_is_off_has_its_cause(kind, options, level, feature, said, started):
    logged, found = started(tiny.model(kind), **{"backend": "triton", **options})
    assert logged == level
    assert re.match(said, found[feature])


@pytest.mark.gpu
def test_experts_that_the_kernel_cannot_compute_stay_transformers_own(started):
    level, found = started(tiny.model("mixtral", hidden_act="tanh"), backend="triton")
    assert (level, found["experts"]) == (
        "WARNING",
        "transformers' own: the kernel does not have the activation of MixtralExperts",
    )
    assert found["CUDA graphs"].startswith("off: transformers' own experts")


def test_weights_that_the_caller_shares_are_a_warning_on_a_gpu(llama, started, monkeypatch):
    monkeypatch.setattr(devices, "has_own_memory", lambda device: True)
    level, found = started(llama, from_folder=False, backend="torch")
    assert (level, found["merged projections"][:25]) == ("WARNING", "0 of 4: your model shares")


def rename_epsilon(model, monkeypatch):
    def forward(norm, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)

    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.epsilon = vars(module).pop("variance_epsilon")


def rename_projection(model, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: mlp.out(mlp.gate_proj(x) * mlp.up_proj(x)))
    for layer in model.model.layers:
        layer.mlp.out = layer.mlp._modules.pop("down_proj")


def rename_rope(model, monkeypatch):
    monkeypatch.setattr(fused, "ROPE_FUNCTION", "another_name")
    monkeypatch.setattr(fusion, "deferring_rope", fused.deferring_rope.__wrapped__)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (rename_epsilon, "0 norms, 2 activations, 2 RoPEs, 0 sums: 5 LlamaRMSNorm not recognised"),
        (rename_projection, "5 norms, 0 activations, 2 RoPEs, 4 sums: 2 LlamaMLP not recognised"),
        (rename_rope, "5 norms, 2 activations, 0 RoPEs, 4 sums: RoPE is not applied"),
    ],
)
def test_a_fusion_that_stops_matching_transformers_is_a_warning(change, said, started, monkeypatch):
    change(model := tiny.model("llama"), monkeypatch)
    level, found = started(model, from_folder=False, backend="torch")
    assert (level, found["fused modules"][: len(said)]) == ("WARNING", said)


def test_a_draft_model_has_its_own_say(llama, make_engine, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "kvboost_triton"):
        make_engine(speculative_config=SpeculativeConfig(tiny.saved(llama, tmp_path)))
    assert re.findall(r"llama (.*model) on", caplog.text) == ["draft model", "model"]


@pytest.mark.parametrize("kind", families.matrix([*tiny.ARCHITECTURES, "longrope"]))
def test_doctor_says_from_the_config_what_the_engine_says(kind, started, tmp_path, capsys):
    _, found = started(tiny.model(kind), device="cpu")
    (tmp_path / "model.safetensors").unlink()
    assert main(["doctor", "--model", str(tmp_path), "--device", "cpu"]) == 0
    foretold = lines(capsys.readouterr().out)
    assert foretold.pop("CUDA graphs")[:4] == found.pop("CUDA graphs")[:4] == "off:"
    assert foretold == found


@tiny.needs("humanfriendly")
@pytest.mark.parametrize(
    ("memory", "graphs", "merged", "layers"),
    [
        (23, "on", "128 of 128", "64 of 64"),
        (8, "off: streamed", "0 of 128: layers are", r"\d+ of 64: .* 8.0 GiB"),
    ],
)
def test_doctor_for_a_gpu_that_is_not_here(memory, graphs, merged, layers, tmp_path, capsys):
    dry_run.write_config(tmp_path, models.config_of("Qwen2.5-32B"))
    assert main(["doctor", "--model", str(tmp_path), "--vram", str(memory << 30), "--device", "cpu"]) == 0
    fused = f"129 norms, 64 activations, 64 RoPEs, {128 if graphs == 'on' else 0} sums$"
    said = "Triton, on a GPU", graphs, fused, merged, layers
    assert all(map(re.match, said, (found := lines(capsys.readouterr().out)).values()))
    assert list(found) == FEATURES
