"""A model type that is not listed runs rightly with strict=False, or is refused with its cause."""

import pytest
import torch
import transformers

from kvboost_triton import KVBoost, boost
from kvboost_triton.kv.spec import UnsupportedModel
from tests.support import families, tiny

TEXT = tiny.tokens(40)
pytestmark = pytest.mark.filterwarnings("ignore:.* is not a tested architecture")


def phi4_multimodal():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    channels = dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel", "nemo_conv_channels"], 32)
    vision = {**tower, "num_hidden_layers": 2, "image_size": 28, "crop_size": 28, "image_token_id": 258}
    audio = {**tower, **channels, "num_blocks": 1, "audio_token_id": 259}
    return tiny.model("phi4_multimodal", vision_config=vision, audio_config=audio)


@pytest.mark.parametrize("way", ["from_pretrained", "loaded", "boost"])
def test_phi4_multimodal_runs_for_text(way, tmp_path):
    model = phi4_multimodal()

    def start(**options):
        if way == "from_pretrained":
            return KVBoost.from_pretrained(tiny.saved(model, tmp_path), dtype="float32", num_blocks=16, **options)
        return (boost if way == "boost" else KVBoost)(model, tiny.TOKENIZER, num_blocks=16, **options)

    with pytest.raises(UnsupportedModel, match="strict=False will load it"):
        start()
    with start(strict=False) as engine:
        families.assert_as_hf(engine.generate(TEXT, 4), model, TEXT)
        for token, kind in (258, "an image"), (259, "a sound"):
            with pytest.raises(ValueError, match=f"placeholder for {kind}"):
                engine.generate([5, token])


def test_a_model_that_passes_the_dry_run_is_not_refused_for_its_attention(make_engine):
    """Falcon-H1 uses the attention interface, though its class does not declare that."""
    sizes = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
    model = tiny.model("falcon_h1", **sizes)
    with pytest.raises(UnsupportedModel, match="strict=False will load it"):
        make_engine(model)
    families.assert_as_hf(make_engine(model, strict=False).generate(TEXT, 4), model, TEXT)


@pytest.mark.parametrize("kind", ["musicgen", "musicgen_melody"])
def test_a_model_with_two_text_models_is_refused(kind, tmp_path):
    parts = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}}
    transformers.AutoConfig.for_model(kind, **parts).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match="decoder-only"):
        KVBoost.from_pretrained(tmp_path, strict=False)


def test_a_draft_head_is_refused(tmp_path):
    transformers.AutoConfig.for_model("gemma4_unified_assistant").save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModel, match="draft head"):
        KVBoost.from_pretrained(tmp_path, strict=False)


def test_a_model_that_returns_the_logits_of_every_row_is_refused(make_engine):
    class EveryRow(transformers.CohereForCausalLM):
        def forward(self, *args, logits_to_keep=0, **options):
            return super().forward(*args, **options)

    model = tiny.model("cohere")
    model.__class__ = EveryRow
    with pytest.raises(UnsupportedModel, match="does not apply logits_to_keep"):
        make_engine(model)


@pytest.mark.parametrize("rows", [1, 12, 20], ids=["layers", "positions", "logits"])
def test_an_error_in_any_dry_run_is_a_refusal(rows, make_engine):
    class Failing(torch.nn.Module):
        def forward(self, x):
            if x.shape[1] == rows:
                raise RuntimeError("these rows do not suit")
            return x

    model = tiny.model("cohere")
    model.model.layers[0].mlp.act_fn = Failing()
    with pytest.raises(UnsupportedModel, match=r"a dry run raised .*these rows do not suit"):
        make_engine(model)
