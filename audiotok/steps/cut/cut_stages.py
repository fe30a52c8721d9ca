"""Where to cut a recording. Its speech is found once, and other bounds are worked out from that."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from audiotok.audio.chunking import Samples
from audiotok.audio.references import AudioOpener, AudioRef
from audiotok.errors import BadInput
from audiotok.ingest.formats.text_files import text_codec_name
from audiotok.io.array_cells import array_field
from audiotok.io.digests import digest_file
from audiotok.models.speech.cutting import SpeechSegment, join_into_clips, segments_from_vad
from audiotok.models.speech.subtitles import parse_subtitles
from audiotok.models.speech.vad import RATE_HZ, Vad, vad_file
from audiotok.recipe.source_settings import CutSettings
from audiotok.stages.base import ClipStage, Result, Stage, StageOutput, mark_hidden

MAX_SUBTITLE_BYTES = 32 << 20


class FindSpeech(ClipStage):
    kind = "cut"
    revision = 1
    rate_hz = RATE_HZ
    schema = pa.schema(
        [mark_hidden(array_field("segments", "<i8", (-1, 2))), mark_hidden(array_field("strengths", "u1", (-1,)))]
    )

    def __init__(self) -> None:
        self._weights = digest_file(str(vad_file()))

    def identity(self) -> dict[str, Any]:
        return {"weights": self._weights}

    def load(self, device: str) -> None:
        super().load(device)
        self._vad = Vad()

    def process_clip(self, blocks: Iterator[Samples]) -> Result:
        return dict(zip(self.schema.names, self._vad.find_speech(blocks), strict=True))


class _Cutter(Stage[Any]):
    revision = 1
    schema = pa.schema({"cuts": pa.string()})  # a list of `cutting.Excerpt`, as JSON

    def __init__(self, settings: CutSettings) -> None:
        self._least, self._most = settings.bounds_ms

    def identity(self) -> dict[str, Any]:
        return {"least_ms": self._least, "most_ms": self._most}

    def _result(self, stretches: Sequence[SpeechSegment]) -> Result:
        return {"cuts": json.dumps(join_into_clips(stretches, self._least, self._most))}


class CutAtPauses(_Cutter):
    kind = "cut_pauses"

    def __init__(self, settings: CutSettings, speech: FindSpeech) -> None:
        super().__init__(settings)
        self.reads = tuple(StageOutput(speech, name) for name in speech.schema.names)
        self._speech = speech

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "speech": self._speech.fingerprint}

    def process(self, batch: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> Iterator[Result]:
        return (self._result(list(segments_from_vad(*speech, self._most))) for speech in batch)


class CutBySubtitles(_Cutter):
    """Its input is the file of subtitles, keyed by its place and stamp."""

    kind = "cut_subtitles"

    def __init__(self, settings: CutSettings, encoding: str) -> None:
        super().__init__(settings)
        self._encoding = encoding

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "encoding": self._encoding}

    def process(self, batch: Sequence[AudioRef]) -> Iterator[Result | BadInput]:
        opener = AudioOpener(batch)
        for reference in batch:
            try:
                with opener.file(reference) as file:
                    content = file.read(MAX_SUBTITLE_BYTES + 1)
                yield self._result(parse_subtitles(self._text(content)))
            except BadInput as fault:
                yield fault

    def _text(self, content: bytes) -> str:
        if len(content) > MAX_SUBTITLE_BYTES:
            raise BadInput("bad_subtitles", f"it is past the limit of {MAX_SUBTITLE_BYTES >> 20} MiB")
        try:
            return content.decode(text_codec_name(self._encoding))
        except UnicodeError:
            why = f"it is not {self._encoding} text. Save it as UTF-8, or set the source's `encoding`."
            raise BadInput("bad_subtitles", why) from None
