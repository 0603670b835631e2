"""GGUF files in several parts, and on the Hub."""

import shutil
from pathlib import Path

import pytest

from bench.llama_cpp import add_sizes
from kvboost_triton import KVBoost, SpeculativeConfig
from kvboost_triton.checkpoints import gguf_parts
from kvboost_triton.cli import main
from tests.support import downloads, tiny

gguf = pytest.importorskip("gguf")

PROMPT = tiny.tokens(20)
SMALL = {"dtype": "float32", "num_blocks": 8}


def write(folder, model, pre="gpt-2", **splitting):
    """Write a Qwen2 or a StableLM, whose tensors GGUF holds as they are. Returns the files in their order."""
    folder.mkdir(exist_ok=True)
    config = model.config
    writer = gguf.GGUFWriter(folder / "tiny.gguf", config.model_type, **splitting)
    add_sizes(writer, config)
    if config.model_type == "stablelm":
        writer.add_layer_norm_eps(config.layer_norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*tiny.TOKENIZER.convert_ids_to_tokens(range(258)), "ab", "<think>"])
    writer.add_token_types([1] * 256 + [3, 3, 4, 4])
    writer.add_token_merges(["a b"])
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight", ".bias"]), weight.detach().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(folder.glob("*.gguf"))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    downloads.forbid_requests(monkeypatch)


@pytest.fixture(scope="module")
def model():
    return tiny.model("qwen2", use_sliding_window=False, layer_types=None, tie_word_embeddings=False)


@pytest.fixture
def parts(model, tmp_path):
    """Three parts, with the model's head in the last."""
    return write(tmp_path / "parts", model, split_max_tensors=10)


def assert_loads(model, *arguments, **options):
    with KVBoost.from_pretrained(*arguments, **SMALL, **options) as engine:
        tiny.assert_as_hf(engine.generate(PROMPT, 3), model, PROMPT, 3)


def test_any_part_may_be_named(model, parts):
    assert len(parts) == 3
    for part in parts:
        assert_loads(model, part)
    assert_loads(model, parts[1].parent.parent, subfolder="parts", gguf_file=parts[1].name)


@pytest.mark.parametrize("tied", [False, True])
def test_a_first_part_without_tensors(tied, tmp_path):
    """StableLM's biases and its kind of residual show only in the names of its tensors."""
    model = tiny.model("stablelm", use_qkv_bias=True, tie_word_embeddings=tied)
    parts = write(tmp_path, model, split_max_tensors=20, small_first_shard=True)
    assert not gguf.GGUFReader(parts[0]).tensors
    assert_loads(model, parts[0])


@pytest.mark.usefixtures("sure_hits")
def test_parts_share_a_disk_cache_with_the_whole_file(model, parts, tmp_path):
    (whole,) = write(tmp_path / "whole", model)
    for path, cached in (whole, 0), (parts[0], 16):
        with KVBoost.from_pretrained(path, **SMALL, chunk_size=16, disk_cache_dir=tmp_path / "kv") as engine:
            assert engine.generate(PROMPT[:17], 1).cached_tokens == cached


def test_doctor_plans_for_all_parts(model, parts, tmp_path, capsys):
    (whole,) = write(tmp_path / "whole", model)
    reports = []
    for path in whole, parts[1]:
        assert main(["doctor", "--model", str(path), "--vram", "8GB"]) == 0
        reports.append(capsys.readouterr().out.partition(str(path))[2])
    assert "weights" in reports[0]
    assert reports[0] == reports[1]
    parts[2].unlink()
    assert main(["doctor", "--model", str(parts[1])]) != 0
    assert parts[2].name in capsys.readouterr().err


@pytest.mark.parametrize("index", [0, 2])
def test_a_missing_or_truncated_part_is_named(index, parts):
    whole = parts[index].read_bytes()
    for damaged in whole[:-100], whole[:60], b"":
        parts[index].write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{parts[index].name} cannot be read.*download it again"):
            KVBoost.from_pretrained(parts[1])
    parts[index].unlink()
    with pytest.raises(OSError, match=f"one of 3 parts.*no file .*{parts[index].name}"):
        KVBoost.from_pretrained(parts[1])


def test_a_part_that_does_not_belong_is_named(model, parts, tmp_path):
    others = {
        "its split.no is 2": parts[2],
        "its split.count is 2": write(tmp_path / "two", model, split_max_tensors=14)[1],
        "its split.no is None": write(tmp_path / "whole", model)[0],
        "and so does tiny-00001": write(tmp_path / "overlapping", model, split_max_tensors=9)[1],
    }
    for cause, other in others.items():
        shutil.copy(other, parts[1])
        with pytest.raises(ValueError, match=f"{parts[1].name} .*{cause}"):
            KVBoost.from_pretrained(parts[0])


def test_parts_that_leave_out_a_tensor(model, parts, tmp_path):
    shutil.copy(write(tmp_path / "later", model, split_max_tensors=11)[2], parts[2])
    with pytest.raises(ValueError, match=f"should hold 27 tensors.* 5 in {parts[2].name}"):
        KVBoost.from_pretrained(parts[0])


def test_a_renamed_part(parts):
    with pytest.raises(ValueError, match=r"model\.gguf is one of 3 parts.*NAME-00001-of-00003\.gguf"):
        KVBoost.from_pretrained(parts[0].rename(parts[0].with_name("model.gguf")))


def test_from_the_hubs_cache_each_part_is_asked_for_once(model, parts, tmp_path, monkeypatch):
    shutil.copytree(parts[0].parent, tmp_path / "repository" / "F32")
    snapshot = downloads.put_in_cache(tmp_path / "repository", tmp_path / "cache", "some/model", "v2")
    where = {"cache_dir": tmp_path / "cache", "revision": "v2", "local_files_only": True}
    download = gguf_parts.hf_hub_download
    asked = []

    def noting(name, file, **options):
        asked.append((Path(file).name, options["revision"]))
        return download(name, file, **options)

    monkeypatch.setattr(gguf_parts, "hf_hub_download", noting)
    assert_loads(model, "some/model", gguf_file=f"F32/{parts[1].name}", **where)
    assert asked == [(parts[1].name, "v2"), (parts[0].name, downloads.COMMIT), (parts[2].name, downloads.COMMIT)]
    assert_loads(model, "some/model", subfolder="F32", gguf_file=parts[0].name, **where)
    (snapshot / "F32" / parts[2].name).unlink()
    with pytest.raises(OSError, match=f"{parts[2].name} cannot be fetched from some/model"):
        KVBoost.from_pretrained("some/model", subfolder="F32", gguf_file=parts[0].name, **where)


def test_an_unknown_pre_tokenizer_needs_a_tokenizer_but_not_in_a_draft(model, tmp_path):
    (path,) = write(tmp_path, model, pre="unheard-of")
    with pytest.raises(ValueError, match=r"tiny\.gguf.*'unheard-of'.*tokenizer="):
        KVBoost.from_pretrained(path)
    tiny.TOKENIZER.save_pretrained(folder := tmp_path / "tokenizer")
    drafting = SpeculativeConfig(draft_model_id=str(path))
    with KVBoost.from_pretrained(path, tokenizer=folder, speculative_config=drafting, **SMALL) as engine:
        result = engine.generate("a text", 3)
    tiny.assert_as_hf(result, model, tiny.TOKENIZER.encode("a text"), 3)
    assert main(["generate", "text", "--max-new-tokens", "1", "--model", str(path), "--tokenizer", str(folder)]) == 0
