"""Every codec keeps one contract. The later tests check what is particular to each codec."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

import audiotok
from audiotok import AudiotokError
from audiotok.errors import BadInput
from tests.support import graphs, nemo, seeded, snacs
from tests.support.corpus import DATA, cli, computed, from_hub, needs_data, real_rows, sound, succeed
from tests.support.references import agreement, mimi_tokens
from tests.support.servers import command

KINDS = ["dmel", "mimi", "nanocodec", "onnx", "encodec", "dac", "xcodec", "snac", "qwen3"]


def by_transformers(folder):
    model = transformers.AutoModel.from_pretrained(folder).eval()
    highest = {"bandwidth": model.config.target_bandwidths[-1]} if model.config.model_type == "encodec" else {}

    @torch.no_grad()
    def tokens(clip):
        samples = torch.from_numpy(clip)[None, None]
        if model.config.model_type == "dac":
            rate, hop = model.config.sampling_rate, int(np.prod(model.config.downsampling_ratios))
            extractor = transformers.DacFeatureExtractor(sampling_rate=rate, hop_length=hop)
            samples = torch.as_tensor(extractor(clip, sampling_rate=rate).input_values[0]).reshape(1, 1, -1)
        return model.encode(samples, **highest).audio_codes.flatten(0, -2).T.numpy()

    return tokens


@pytest.fixture(scope="module")
def cases(tmp_path_factory, tiny_mimi):
    """Return each kind's model, its reference, the shortest clip that the reference takes, and its frame count."""
    root = tmp_path_factory.mktemp("codecs")
    plain, *archive = nemo.seeded_nano()
    graph = graphs.save_graph(root / "cosy" / "speech_tokenizer_v2.onnx")
    encodec, dac, xcodec = (getattr(seeded, f"save_{name}")(root / name) for name in KINDS[4:7])
    mimi = transformers.MimiModel.from_pretrained(tiny_mimi).eval()
    snac, qwen3 = snacs.save_snac(root / "snac", **snacs.NARROW), seeded.save_qwen3(root / "qwen3", tiny_mimi)
    table = {
        "snac": (root / "snac", lambda clip: snacs.snac_tokens(snac, [clip])[0], 1, lambda n: -(-n // 2048)),
        "qwen3": (qwen3, lambda clip: mimi_tokens(mimi, [clip], 7)[0], 1, lambda n: -(-n // 1920)),
        "dmel": ("dmel", None, 0, lambda n: 1 + n // 400),
        "mimi": (tiny_mimi, lambda clip: mimi_tokens(mimi, [clip])[0], 1, lambda n: -(-n // 1920)),
        "nanocodec": (nemo.write_archive(root / "a.nemo", *archive), plain.tokens, 4 * 1764, lambda n: -(-n // 1764)),
        "onnx": (graph, lambda clip: graphs.whisper_tokens(graph, clip), 201, lambda n: -(-max(n // 160, 1) // 4)),
        "encodec": (encodec, by_transformers(encodec), 1, lambda n: -(-n // 320)),
        "dac": (dac, by_transformers(dac), 1, lambda n: -(-n // 320)),
        "xcodec": (xcodec, by_transformers(xcodec), 320, None),
    }
    return {
        kind: SimpleNamespace(**dict(zip(("model", "reference", "shortest", "frames"), it, strict=True)))
        for kind, it in table.items()
    }


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_contract(cases, kind):
    case, codec = cases[kind], audiotok.load_codec(cases[kind].model)
    rate, hop = codec.geometry.sample_rate_hz, codec.geometry.frame_samples
    lengths = [
        1,
        *(frames * hop + step for frames in (1, 9, 31) for step in (-1, 0, 1, hop // 2)),
        20 * rate + 7,
        63 * rate + 11,
    ]
    clips = [sound(length, length / rate + 1, rate)[:length] for length in lengths]
    together = codec.encode(clips)
    assert codec.kind == kind

    for length, tokens in zip(lengths, together, strict=True):
        assert (tokens.dtype, tokens.shape[1]) == (np.int32, codec.geometry.codebooks)
        assert (
            len(tokens) == case.frames(length)
            if case.frames
            else len(tokens) > 0 and abs(len(tokens) - length / hop) <= 1
        )
        assert ((tokens >= 0) & (tokens < codec.geometry.codebook_sizes)).all()
    assert min(len(np.unique(codebook)) for codebook in together[-1].T) > 3
    if case.reference:
        taken = [at for at, length in enumerate(lengths) if length >= case.shortest]
        assert agreement([together[at] for at in taken], [case.reference(clips[at]) for at in taken]) >= 0.999
    assert agreement([codec.encode([clip])[0] for clip in clips[:-1]], together[:-1]) == 1
    assert agreement(codec.encode(clips[-3::-2]), together[-3::-2]) == 1
    assert np.array_equal(codec.encode_stream(np.array_split(clips[-1], 17)), together[-1])
    assert np.array_equal(audiotok.load_codec(case.model, codebooks=1).encode(clips[9:10])[0], together[9][:, :1])
    with pytest.raises(AudiotokError, match="mono clips"):
        codec.encode(clips[3])


@pytest.mark.download
@pytest.mark.parametrize("name", ["facebook/encodec_24khz", "descript/dac_16khz"])
def test_real_weights_equal_transformers(name):
    reference, codec = by_transformers(from_hub(name)), audiotok.load_codec(name)
    clips = [sound(name, 24, codec.geometry.sample_rate_hz)]
    assert agreement(codec.encode(clips), list(map(reference, clips))) >= 0.999


@needs_data
@pytest.mark.parametrize("kind", KINDS[2:])
def test_each_codec_runs_from_a_recipe_on_real_speech(corpus, cases, kind):
    corpus.table_of_dicts("clips.csv", real_rows("speech")[::20])
    keys = {
        "sources": [{"table": "clips.csv", "audio": DATA / "speech"}],
        "stages": {"codec": {"model": cases[kind].model}},
    }
    summary = corpus.run(**keys, exports=[{"format": "jsonl", "to": "out"}])
    assert (summary["rows"]["accepted"], computed(summary)) == (8, {"codec": 8})
    codec = audiotok.load_codec(cases[kind].model)
    for clip in list(corpus.data())[::3]:
        samples, rate = audiotok.read_audio(clip["audio"])
        assert np.array_equal(clip["tokens"], codec.encode([samples], rate)[0])


@pytest.mark.parametrize("kind", ["mimi", "encodec", "dac", "xcodec"])
@pytest.mark.slow
def test_decoding_equals_transformers_and_a_missing_tensor_is_an_error(cases, kind, tmp_path):
    folder = cases[kind].model
    codec, model = audiotok.load_codec(folder, 2), transformers.AutoModel.from_pretrained(folder).eval()
    [tokens] = codec.encode([sound("a", 1, codec.geometry.sample_rate_hz)])
    codes = torch.from_numpy(tokens.T[None]).long()
    given = {"audio_codes": codes[None], "audio_scales": [None]} if kind == "encodec" else {"audio_codes": codes}
    np.testing.assert_allclose(codec.decode(tokens), model.decode(**given).audio_values.detach().flatten(), atol=1e-5)
    with pytest.raises(AudiotokError, match="inside its codebook"):
        codec.decode(tokens + 64)

    weights = load_file(folder / "model.safetensors")
    del weights[next(name for name in sorted(weights) if "encoder" in name and name.endswith("bias"))]
    save_file(weights, shutil.copytree(folder, tmp_path / "copy") / "model.safetensors")
    with pytest.raises(AudiotokError, match="no tensor"):
        audiotok.load_codec(tmp_path / "copy")


def test_nanocodec_decodes_as_nemo_does(tmp_path):
    """The samples are what NeMo 3.0's own quantizer and CausalHiFiGANDecoder gave with these weights."""
    tokens = [[3429, 2568, 2060, 1087], [1241, 165, 303, 66], [706, 3279, 2618, 3680]]
    samples = audiotok.load_codec(nemo.save_nano(tmp_path / "a.nemo")).decode(tokens)
    expected = [0.05762, 0.02158, 0.02223, 0.01497, 0.02225, 0.02175, 0.01984, 0.0234]
    assert len(samples) == 3 * 1764
    np.testing.assert_allclose(samples[::700], expected, atol=1e-5)


def test_dmel_decodes_to_audio_with_nearly_the_same_tokens():
    codec = audiotok.load_codec("dmel")
    [tokens] = codec.encode([sound("a", 2)])
    assert (np.abs(codec.encode([codec.decode(tokens)])[0][:-1] - tokens) <= 1).mean() > 0.95


def test_what_we_cannot_do_right_is_refused_by_name(cases, tmp_path):
    config = shutil.copytree(cases["encodec"].model, tmp_path / "48khz") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"audio_channels": 2, "chunk_length_s": 1.0}))
    with pytest.raises(AudiotokError, match=r"audio_channels.*chunk_length_s"):
        audiotok.load_codec(config.parent)
    (config.parent / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config.write_text(
        json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}})
    )
    with pytest.raises(AudiotokError, match="is a novel model"):
        audiotok.load_codec(config.parent)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(BadInput, match="too_long: X-Codec takes a clip whole"):
        audiotok.load_codec(cases["xcodec"].model).encode([np.ones(121 * 16_000)])
    with pytest.raises(AudiotokError, match="for ONNX tokenizers"):
        audiotok.load_codec("dmel", frontend="htk")
    with pytest.raises(AudiotokError, match="no decoder for qwen3"):
        audiotok.load_codec(cases["qwen3"].model).decode([[0] * 7])


@needs_data
@pytest.mark.parametrize("piece_frames", [256, 20])
def test_nanocodec_gives_nemo_s_own_tokens_whole_and_in_pieces(monkeypatch, piece_frames):
    monkeypatch.setattr("audiotok.models.networks.nano_encoder.CHUNK_FRAMES", piece_frames)
    codec = audiotok.load_codec(DATA / "nanocodec")
    for case in map(json.loads, (DATA / "nanocodec" / "tokens.jsonl").read_text().splitlines()):
        assert (
            codec.encode([audiotok.read_audio(DATA / case["file"])[0][: case["samples"]]])[0].tolist() == case["tokens"]
        )


@pytest.mark.parametrize(
    ("activation", "pad_mode"), [("elu", "zeros"), ("snake", "replicate"), ("half_snake", "reflect")]
)
@pytest.mark.slow
def test_nanocodec_follows_its_config(tmp_path, activation, pad_mode):
    plain, *archive = nemo.seeded_nano(down_sample_rates=[2, 5, 8], activation=activation, pad_mode=pad_mode)
    clip = sound("a", 3, 22_050)
    codec = audiotok.load_codec(nemo.write_archive(tmp_path / "gzipped.nemo", *archive, "w:gz"))
    assert agreement(codec.encode([clip]), [plain.tokens(clip)]) >= 0.999


def test_nanocodec_as_nvidia_released_it_spells_its_weights_the_older_way(tmp_path):
    plain, config, weights = nemo.seeded_nano(pad_mode="replicate")
    older = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    for new, old in older.items():
        weights = {name.replace(new, old): tensor for name, tensor in weights.items()}
    codec, clip = audiotok.load_codec(nemo.write_archive(tmp_path / "a.nemo", config, weights)), sound("a", 3, 22_050)
    assert agreement(codec.encode([clip]), [plain.tokens(clip)]) >= 0.999


@pytest.mark.parametrize(("codes", "name"), [(4096, "speech_tokenizer_v1"), (4096, "model"), (6561, "model")])
def test_cosyvoice_at_25_hz_has_its_own_version_s_vocabulary(tmp_path, monkeypatch, codes, name):
    monkeypatch.setattr(graphs, "CODES", codes)
    geometry = audiotok.load_codec(graphs.save_graph(tmp_path / f"{name}.onnx")).geometry
    assert (geometry.frame_rate_hz, geometry.codebook_sizes) == (25, (codes,))


def test_nemo_archive_is_read_strictly_and_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    _, config, weights = nemo.seeded_nano(down_sample_rates=[2])
    for change, tensors, message in (
        ({"_target_": "nemo.CausalHiFiGANEncoder"}, weights, "CausalHiFiGANEncoder"),
        ({"new_trick": True}, weights, "new_trick"),
        ({"in_kernel_size": 5}, weights, "where the config says"),
        ({}, dict(list(weights.items())[1:]), "no tensor audio_encoder.pre_conv"),
        ({}, weights | {"extra": Payload()}, "runs no code"),
    ):
        path = nemo.write_archive(
            tmp_path / "a.nemo", config | {"audio_encoder": config["audio_encoder"] | change}, tensors
        )
        with pytest.raises(AudiotokError, match=message):
            audiotok.load_codec(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(AudiotokError, match="damaged"):
        audiotok.load_codec(path)


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.slow
def test_onnx_windows_lose_no_token_at_any_length(tmp_path, stride):
    path = graphs.save_graph(tmp_path / "a.onnx", stride, save_as_external_data=True, location="a.data")
    codec, samples = audiotok.load_codec(tmp_path), sound("long", 60)
    assert (codec.geometry.frame_rate_hz, codec.geometry.codebook_sizes) == {2: (50, (4096,)), 4: (25, (6561,))}[stride]
    assert codec.checkpoint.file_names == ["a.onnx", "a.data"]
    lengths = [2601, 2999, 3000, 3001, 5201, 5300, 5400, 5599, 5600, 5601]
    tokens = codec.encode(samples[: 160 * frames] for frames in lengths)
    assert list(map(len, tokens)) == [-(-frames // stride) for frames in lengths]
    assert (
        agreement(tokens[3::3], [graphs.whisper_tokens(path, samples[: 160 * it], stride) for it in lengths[3::3]])
        >= 0.999
    )


def test_htk_front_end_takes_a_clip_whole_at_its_own_rate(cases, tmp_path):
    wrapper = {
        "model_type": "wrapper",
        "source_onnx_file": "onnx/g.onnx",
        "audio_sample_rate": 16_000,
        "n_fft": 512,
        "win_length": 400,
    }
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    path, clip = graphs.save_graph(tmp_path / "onnx" / "g.onnx"), sound("a", 33, 22_050)

    samples = np.interp(np.linspace(0, 1, 33 * 16_000), np.linspace(0, 1, len(clip)), clip)
    power = [
        np.abs(np.fft.rfft(samples[at : at + 400] * np.hanning(400), 512)) ** 2
        for at in range(0, len(samples) - 399, 160)
    ]
    edges = np.floor(513 * 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), 130)) / 16_000).astype(int)
    bank = np.zeros((128, 257))
    for band, (left, centre, right) in enumerate(zip(edges, edges[1:], edges[2:], strict=False)):
        bank[band, left:centre] = np.linspace(0, 1, centre - left, endpoint=False)
        bank[band, centre:right] = np.linspace(1, 0, right - centre, endpoint=False)
    expected = graphs.run_graph(path, np.log((bank @ np.transpose(power)).clip(1e-10)))

    long, short = audiotok.load_codec(tmp_path, frontend="htk").encode([clip, clip[:5]], 22_050)
    assert (agreement([long], [expected]) >= 0.999, len(short)) == (True, 1)
    assert np.array_equal(*(audiotok.load_codec(it).encode([clip[:9999]])[0] for it in (tmp_path, cases["onnx"].model)))


def test_onnx_graph_of_another_kind_or_vocabulary_is_named(cases, tmp_path):
    with pytest.raises(AudiotokError, match="found: n, waveform"):
        audiotok.load_codec(graphs.save_graph(tmp_path / "a.onnx", inputs=("waveform", "n")))
    graphs.save_graph(tmp_path / "b.onnx")
    with pytest.raises(AudiotokError, match="several models"):
        audiotok.load_codec(tmp_path)
    with pytest.raises(AudiotokError, match="Set codebook_size"):
        audiotok.load_codec(cases["onnx"].model, codebook_size=100).encode([sound("a")])


@pytest.mark.parametrize(
    ("kind", "geometry", "name", "shape"),
    [
        ("onnx", "25 frames a second, 1 codebooks of 6561", "codebook", (6561, 8)),
        ("nanocodec", "12.5 frames a second, 4 codebooks of 4032", "audio_encoder.post_conv.conv.bias", (16,)),
        ("mimi", "24000 Hz, 1920 samples a frame", "downsample.conv.weight", (32, 32, 4)),
    ],
)
def test_inspect(cases, kind, geometry, name, shape):
    model = cases[kind].model
    first, *tensors = cli("inspect", model).splitlines()
    assert geometry in first
    assert f"{name}\t{list(shape)}\tfloat32" in tensors
    tensor = audiotok.read_tensor(model, name)
    assert tensor.shape == shape
    assert str(tensor) in cli("inspect", model, name)
    with pytest.raises(AudiotokError, match=f"nearest are: {name}"):
        audiotok.read_tensor(model, f"{name}s")


@pytest.mark.slow
def test_encode_and_decode_commands(corpus, monkeypatch):
    names, codec = corpus.captioned(2), audiotok.load_codec("dmel")
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", *names]])
    corpus.run(pairs={"table": "votes.csv"}, exports=[{"format": "dpo", "to": "out"}])
    tokens = [clip["tokens"] for clip in corpus.data()]
    done = command("audiotok", "encode", "dmel", names[0], "clips.csv", names[1], cwd=corpus.root)
    assert [json.loads(line)["tokens"] for line in done.stdout.splitlines()] == [it.tolist() for it in tokens]
    assert (done.returncode, "clips.csv: undecodable" in done.stderr) == (1, True)
    monkeypatch.chdir(corpus.root)
    succeed("encode", "dmel", names[0], "--codebooks", 3, "--to", "npy")
    assert np.array_equal(np.load(corpus.root / "npy" / "0.npy"), tokens[0][:, :3])
    for source, which, clip in (("store", "clips/1.wav", 1), ("out", 1, 0)):
        succeed("decode", source, which, "--to", "heard.wav")
        np.testing.assert_allclose(
            soundfile.read(corpus.root / "heard.wav")[0], codec.decode(tokens[clip]).clip(-1, 1), atol=1e-4
        )
