"""Text and audio embeddings equal those of transformers."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import audiotok
from tests.support.corpus import from_hub, sound

CAPTIONS = ["rain", "", "A dog barks twice, then a door slams.", "é 犬", "word " * 100]


def tokenize(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(CAPTIONS, max_length=32, padding="max_length", truncation=True, return_tensors="pt")


def assert_close(ours, theirs):
    assert ours.dtype == np.float16
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.fixture(params=["seeded", pytest.param("laion/clap-htsat-unfused", marks=pytest.mark.download)])
def clap(request, tiny_clap):
    return tiny_clap if request.param == "seeded" else from_hub(request.param)


@torch.no_grad()
def test_clap_text_equals_transformers_padded_positions_too(clap):
    model = transformers.ClapModel.from_pretrained(clap).eval()
    output = model.text_model(**tokenize(clap))
    sequences, pooled = audiotok.load_embedder(clap).encode_text(CAPTIONS)
    assert_close(sequences, output.last_hidden_state)
    assert_close(pooled, model.text_projection(output.pooler_output))
    assert len(np.unique(pooled, axis=0)) == len(CAPTIONS)


@torch.no_grad()
def test_clap_audio_equals_transformers_and_takes_fixed_windows_past_10_seconds(clap):
    model = transformers.ClapModel.from_pretrained(clap).eval()
    front_end = transformers.ClapFeatureExtractor.from_pretrained(clap)
    clip = sound("long", 14, 48_000)
    first, rest = (
        model.get_audio_features(**front_end(part, sampling_rate=48_000, return_tensors="pt")).pooler_output[0]
        for part in (clip[:480_000], clip[480_000:])
    )
    short, long, again = audiotok.load_embedder(clap).encode_audio([clip[480_000:], clip, clip])
    assert_close(short, rest)
    assert_close(long, torch.nn.functional.normalize(10 * first + 4 * rest, dim=0))
    assert (long == again).all()
    assert (long != short).any()


@pytest.mark.parametrize(
    ("name", "kind"), [("FacebookAI/roberta-base", "RobertaModel"), ("google-t5/t5-small", "T5EncoderModel")]
)
@torch.no_grad()
@pytest.mark.download
def test_plain_encoder_is_pooled_by_the_masked_mean(name, kind):
    folder = from_hub(name)
    tokens = tokenize(folder)
    hidden = getattr(transformers, kind).from_pretrained(folder).eval()(**tokens).last_hidden_state
    embedder = audiotok.load_embedder(name)
    sequences, pooled = embedder.encode_text(CAPTIONS)
    assert_close(sequences, hidden)
    assert_close(
        pooled, torch.stack([row[mask == 1].mean(0) for row, mask in zip(hidden, tokens.attention_mask, strict=True)])
    )
    assert (embedder.encode_text(CAPTIONS[2:3])[0][0] == sequences[2]).all()
    with pytest.raises(audiotok.AudiotokError, match="cannot embed audio"):
        embedder.encode_audio([sound("a")])


def test_a_caption_s_embedding_does_not_depend_on_its_batch(tiny_clap):
    embedder = audiotok.load_embedder(tiny_clap)
    captions = [f"caption {'x' * number}" for number in range(19)]
    sequences, pooled = embedder.encode_text(captions)
    for number, caption in enumerate(captions):
        alone = embedder.encode_text([caption])
        assert (alone[0][0] == sequences[number]).all()
        assert (alone[1][0] == pooled[number]).all()


def test_pytorch_weights_load_as_safetensors_do_and_as_strictly(tiny_clap, tmp_path):
    folder = shutil.copytree(tiny_clap, tmp_path / "clap", ignore=lambda *_: ["model.safetensors"])
    weights = load_file(tiny_clap / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    expected = audiotok.load_embedder(tiny_clap).encode_text(["rain"])[1]
    assert (audiotok.load_embedder(folder).encode_text(["rain"])[1] == expected).all()
    del weights["text_projection.linear1.weight"]
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(audiotok.AudiotokError, match=r"no tensor text_projection\.linear1\.weight"):
        audiotok.load_embedder(folder)


def test_folder_without_a_tokenizer_is_refused(tiny_clap, tmp_path):
    folder = shutil.copytree(tiny_clap, tmp_path / "clap", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(audiotok.AudiotokError, match="tokenizer"):
        audiotok.load_embedder(folder)
