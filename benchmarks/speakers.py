"""Measure how well clips are kept to one voice and named, and how fast. Speeds are for one core.

Usage: python -m benchmarks.speakers DATA --model FILE [--only NAME ...] [--tuning]

DATA has the folders speech, conversation and sounds. `--model` is the speaker-embedding model. Only `speed` needs it.
Half of LibriSpeech's readers were used to choose audiotok's thresholds. They are left out, unless `--tuning` is given,
which uses only them.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx
import soundfile
import torch
from scipy.signal import butter, sosfilt
from scipy.stats import mannwhitneyu

import audiotok
from audiotok.models.speech.speakers.embedder import SpeakerEmbedder
from audiotok.models.speech.speakers.segmentation import Segmenter
from audiotok.models.speech.speakers.turns import turns_from_segmentation
from audiotok.models.speech.speakers.voice_profile import profile_voice
from audiotok.models.speech.vad import Vad
from audiotok.pipeline.direct import run_directly
from audiotok.stages.quality import DnsmosStage
from audiotok.steps.cut.turn_stages import DEFAULT_SEGMENTATION_MODEL, find_segmentation_model
from benchmarks.captions import TUNING_READERS
from benchmarks.resource_usage import measure_python
from benchmarks.timing import time_methods
from tests.support.conversations import RATE_HZ, Conversation, make_conversation, trimmed_sentences
from tests.support.speaker_graphs import copy_with_metadata

OTHER_READERS = ("3005", "3080", "3331", "367", "533")
CONVERSATIONS = 8  # Each has all the readers' sentences, in another order.
MIN_CONSISTENCY = 0.4
MUSIC = ("Hungarian_Dance*", "*Sugar_Plum*", "*Vibe_Ace*", "*trumpet*")
# sherpa-onnx needs this metadata in the segmentation model's file.
SEGMENTATION_METADATA = {
    "sample_rate": 16_000,
    "window_size": 160_000,
    "receptive_field_size": 991,
    "receptive_field_shift": 270,
    "num_speakers": 3,
    "powerset_max_classes": 2,
    "num_classes": 7,
}


def as_on_telephone(samples: np.ndarray) -> np.ndarray:
    """Keep 300 to 3,400 Hz, and add noise. Different people sound more alike on one line than in their own rooms."""
    speech = sosfilt(butter(8, (300, 3400), "band", fs=RATE_HZ, output="sos"), samples)
    noise = np.random.default_rng(len(samples)).normal(0, 0.003, len(samples))
    noise = sosfilt(butter(8, 3400, fs=RATE_HZ, output="sos"), noise)
    return (0.05 * speech / speech.std() + noise).clip(-1, 1).astype(np.float32)


class Benchmark:
    """The readers' sentences, and one store that all the measurements share."""

    def __init__(self, args: argparse.Namespace, root: Path) -> None:
        self._data = args.data
        self._root = root
        self._speaker = {"model": str(args.model)} if args.model else {}
        self._sentences = trimmed_sentences(args.data / "speech", TUNING_READERS if args.tuning else OTHER_READERS)

    def _run(self, source: dict[str, Any], **keys: Any) -> list[Any]:
        """Return the clips that a run publishes."""
        store = self._root / "store"
        run_directly({"store": store, "sources": [source], "duplicates": "keep", **keys}, override_gates=True)
        return list(audiotok.open_dataset(store))

    def _save_conversations(self, folder: str, sentences: Any, count: int, **options: Any) -> dict[str, Conversation]:
        conversations = {f"{seed}": make_conversation(sentences, seed, **options) for seed in range(count)}
        for name, conversation in conversations.items():
            conversation.save(self._root / folder / f"{name}.flac")
        return conversations

    def _compare_cuts(self, folder: Path, conversations: dict[str, Conversation]) -> None:
        """Print, for each of four recipes, how many clips mix several voices and how much speech is kept."""
        stages = {"speaker": self._speaker}
        filters = {"where": {"voice_consistency": {"min": MIN_CONSISTENCY}}}
        recipes = {
            "cut at pauses": ({}, {}),
            "the filter alone": ({}, {"stages": stages, "filters": filters}),
            "speakers": ({"speakers": True}, {}),
            "speakers and the filter": ({"speakers": True}, {"stages": stages, "filters": filters}),
        }
        speech_seconds = sum(conversation.speech_seconds for conversation in conversations.values())
        for label, (cut, keys) in recipes.items():
            clips = self._run({"audio": folder, "cut": cut}, **keys)
            truths = [(conversations[Path(clip["audio"]).stem], clip) for clip in clips]
            mixed = sum(conversation.is_mixed(clip) for conversation, clip in truths)
            kept = sum(conversation.seconds_by_speaker(clip).total() for conversation, clip in truths)
            print(
                f"  {label}: {mixed} of {len(clips)} clips are mixed ({mixed / max(len(clips), 1):.1%}), and "
                f"{kept / speech_seconds:.1%} of the speech is kept."
            )
        # These are the clips of the last recipe.
        people_by_name: dict[str, Counter[str]] = {}
        for conversation, clip in truths:
            people_by_name.setdefault(clip["speaker"], Counter())[conversation.main_speaker(clip)] += 1
        misplaced = sum(people.total() - max(people.values()) for people in people_by_name.values())
        voices = {(clip["audio"], conversation.main_speaker(clip)) for conversation, clip in truths}
        print(f"  {len(voices)} voices get {len(people_by_name)} names. {misplaced} clips have another voice's name.")

    def joined(self) -> None:
        print("Sentences of different readers, 0.1 to 0.5 s apart:")
        self._compare_cuts(self._root / "joined", self._save_conversations("joined", self._sentences, CONVERSATIONS))

    def overlapped(self) -> None:
        print("Sentences of different readers, which overlap by up to 1.2 s:")
        conversations = self._save_conversations("overlapped", self._sentences, 3, pause_seconds=(-1.2, 0.1))
        self._compare_cuts(self._root / "overlapped", conversations)

    def conversation(self) -> None:
        print("A telephone call:")
        folder = self._data / "conversation"
        call = Conversation.from_files(folder / "sample.flac", folder / "sample.rttm")
        call.save(self._root / "call/call.flac")  # away from its RTTM file
        self._compare_cuts(self._root / "call", {"call": call})

    def telephone(self) -> None:
        print("Sentences of different readers, in a telephone's band and with its noise:")
        sentences = {reader: list(map(as_on_telephone, own)) for reader, own in self._sentences.items()}
        self._compare_cuts(self._root / "telephone", self._save_conversations("telephone", sentences, 3))

    def naming(self) -> None:
        """Name some readers from one sentence each, which is in no clip. The other readers are strangers."""
        for min_seconds in (5, 0):
            print(f"Each example is its reader's shortest sentence of at least {min_seconds} s:")
            self._name_readers(self._root / f"naming{min_seconds}", min_seconds)

    def _name_readers(self, folder: Path, min_example_seconds: float) -> None:
        readers = list(self._sentences)
        rest = {}  # each reader's sentences, without the example
        for reader, sentences in self._sentences.items():
            example = min((samples for samples in sentences if len(samples) >= min_example_seconds * RATE_HZ), key=len)
            Conversation(example, []).save(folder / f"examples/{reader}.flac")
            rest[reader] = [samples for samples in sentences if samples is not example]
            for index, sentence in enumerate(rest[reader]):
                Conversation(sentence, []).save(folder / f"sentences/{reader}-{index}.flac")
        conversations = self._save_conversations(f"{folder.name}/recordings", rest, 2)

        def true_speaker(clip: Any) -> str:
            stem = Path(clip["audio"]).stem
            return conversations[stem].main_speaker(clip) if stem in conversations else stem.partition("-")[0]

        sources = {
            "Separate sentences": {"audio": folder / "sentences"},
            "Cut recordings": {"audio": folder / "recordings", "cut": {"speakers": True}},
        }
        for label, source in sources.items():
            counts: Counter[str] = Counter()
            for first in range(len(readers)):  # Each reader is known in three rounds, and a stranger in the others.
                known = (readers * 2)[first : first + 3]
                voices = {reader: folder / f"examples/{reader}.flac" for reader in known}
                for clip in self._run(source, stages={"speaker": self._speaker | {"voices": voices}}):
                    is_named = clip["speaker"] in known
                    conversation = conversations.get(Path(clip["audio"]).stem)
                    if conversation and conversation.is_mixed(clip):  # No name is right for such a clip.
                        counts["mixed and named" if is_named else "mixed and unnamed"] += 1
                    elif true_speaker(clip) not in known:
                        counts["strangers named" if is_named else "strangers unnamed"] += 1
                    elif is_named:
                        counts["right" if clip["speaker"] == true_speaker(clip) else "wrong"] += 1
                    else:
                        counts["missed"] += 1
            share = counts["right"] / (counts["right"] + counts["wrong"] + counts["missed"])
            print(f"  {label}: {share:.1%} of the known voices' clips have the right name. {dict(counts)}")

    def speed(self) -> None:
        """Time the search for turns, alone and with all the embedding, against sherpa-onnx's diarization."""
        segmentation_path = find_segmentation_model(DEFAULT_SEGMENTATION_MODEL, None).paths()[0]
        segmentation_copy = copy_with_metadata(segmentation_path, self._root / "turns.onnx", **SEGMENTATION_METADATA)
        embedding_copy = copy_with_metadata(self._speaker["model"], self._root / "voices.onnx", language="any")
        pyannote = sherpa_onnx.OfflineSpeakerSegmentationPyannoteModelConfig(segmentation_copy)
        diarization = sherpa_onnx.OfflineSpeakerDiarization(
            sherpa_onnx.OfflineSpeakerDiarizationConfig(
                segmentation=sherpa_onnx.OfflineSpeakerSegmentationModelConfig(pyannote, num_threads=1),
                embedding=sherpa_onnx.SpeakerEmbeddingExtractorConfig(embedding_copy, num_threads=1),
                clustering=sherpa_onnx.FastClusteringConfig(threshold=0.5),
            )
        )
        vad, segmenter, embedder = Vad(), Segmenter(segmentation_path), SpeakerEmbedder(self._speaker["model"])

        def find_turns(samples: np.ndarray) -> Any:
            return turns_from_segmentation(segmenter.segment([samples]), *vad.find_speech([samples])).turns

        def find_and_embed_turns(samples: np.ndarray) -> Any:
            spans = (slice(turn.start * RATE_HZ // 1000, turn.end * RATE_HZ // 1000) for turn in find_turns(samples))
            return [profile_voice(embedder, [samples[span]]) for span in spans]

        # `time_methods` warms up on the first batch, so that one is short.
        recordings = [make_conversation(self._sentences, seed, count).samples for seed, count in enumerate((3, 25, 25))]
        times, _ = time_methods(
            [[recording] for recording in recordings],
            sherpa=lambda batch: list(map(diarization.process, batch)),
            turns=lambda batch: list(map(find_turns, batch)),
            turns_and_embeddings=lambda batch: list(map(find_and_embed_turns, batch)),
        )
        seconds = sum(map(len, recordings)) / RATE_HZ
        for name, taken in times.items():
            print(f"{name}: {seconds / taken:.1f}x real time, {times['sherpa'] / taken:.1f}x sherpa-onnx.")

    def background(self) -> None:
        """Put music under the sentences, and see how well `dnsmos_bak` tells those from the clean ones."""
        stage = DnsmosStage(background=True)
        stage.load("cpu")
        paths = [next((self._data / "sounds/librosa").glob(pattern)) for pattern in MUSIC]
        pieces = [audiotok.read_audio(path, RATE_HZ)[0] for path in paths]
        sentences = [sentence for own in self._sentences.values() for sentence in own]

        def scores(below_db: float) -> dict[str, np.ndarray]:
            results = []
            for index, speech in enumerate(sentences):
                music = np.resize(np.roll(pieces[index % len(pieces)], -index * RATE_HZ), len(speech))
                gain = speech.std() / music.std() * 10 ** (-below_db / 20)
                results.append(stage.process_clip(iter([speech + np.float32(gain) * music])))
            return {name: np.array([result[name] for result in results]) for name in ("dnsmos_bak", "dnsmos")}

        clean = scores(np.inf)
        for below_db in (5, 10, 20, 30):
            mixed = scores(below_db)
            areas = {name: mannwhitneyu(clean[name], mixed[name]).statistic / len(sentences) ** 2 for name in clean}
            shares = [
                f"under {limit}: {np.mean(mixed['dnsmos_bak'] < limit):.0%} "
                f"(clean {np.mean(clean['dnsmos_bak'] < limit):.0%})"
                for limit in (3, 3.5)
            ]
            print(
                f"Music {below_db} dB below the speech: dnsmos_bak is {', '.join(shares)}. "
                f"Area under the ROC curve: {areas['dnsmos_bak']:.2f}, and {areas['dnsmos']:.2f} for dnsmos."
            )

    def memory(self) -> None:
        """Measure the peak memory of a run with one worker, which cuts one recording and names its voices."""
        ten_minutes = np.resize(make_conversation(self._sentences, 0).samples, 600 * RATE_HZ)
        for repeats in (1, 60):
            folder = self._root / f"memory{repeats}"
            folder.mkdir()
            with soundfile.SoundFile(folder / "talk.flac", "w", RATE_HZ, 1) as file:
                for repeat in range(repeats):
                    file.write(np.roll(ten_minutes, 9973 * repeat))  # rotated, so that the repeats differ
            recipe = {
                "store": f"{folder}/store",
                "sources": [{"audio": f"{folder}/*.flac", "cut": {"speakers": True}}],
                "workers": 1,
                "stages": {"speaker": self._speaker},
            }
            script = f"from audiotok.pipeline.direct import run_directly; run_directly({recipe!r})"
            usage = measure_python("-c", script)
            print(f"{10 * repeats} minutes in one file: {usage.memory_mb:.0f} MB, {usage.seconds:.0f} s.", flush=True)


MEASUREMENTS = ("joined", "overlapped", "conversation", "telephone", "naming", "speed", "background", "memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", type=Path, help="an ONNX file, which `speed` needs")
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS)
    parser.add_argument("--tuning", action="store_true")
    args = parser.parse_args()
    if "speed" in args.only and not args.model:
        parser.error("`speed` needs --model, since sherpa-onnx takes only a file.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        for name in args.only:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
