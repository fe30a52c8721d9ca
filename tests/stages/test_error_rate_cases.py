"""Whisper's transcripts of real clips get the same error rates whichever conventions their captions follow."""

import pytest

from tests.support.corpus import DATA, from_hub, needs_data

WHISPER = "openai/whisper-base"


@needs_data
@pytest.mark.parametrize(
    ("case", "language", "rates"),
    [
        ("cer-angle-tags", "en", [0]),
        ("cer-chinese-script", "zh", [1 / 3, 1 / 3]),
        ("cer-numbers", "de", [0]),
        ("cer-spaces", "zh", [1 / 3, 1 / 3]),
        ("cer-turkish-case", "tr", [0]),
        ("cer-vowel-marks", "ar", [0]),
    ],
)
def test_convention_of_a_caption_is_no_error(corpus, case, language, rates):
    from_hub(WHISPER, "generation_config.json", "normalizer.json")
    table = DATA / "cases-speech" / case / "clips.csv"
    corpus.run(sources=[{"table": table}], stages={"transcribe": {"model": WHISPER, "language": language}})
    for column in ("cer", "wer"):
        assert [clip[column] for clip in corpus.data()] == pytest.approx(rates, abs=1e-5)
