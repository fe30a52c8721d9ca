"""The baseline of `benchmarks.whole_job`: a plain script that takes one clip at a time through each model's package.

It runs Silero on each recording, but then takes audiotok's spans, so that both sides work on the same clips.

Usage: python -m benchmarks.whole_job_script FOLDER WHISPER MIMI
It reads FOLDER/spans.json, which maps each recording's path to its clips' times, and writes FOLDER/script.jsonl.
"""

import json
import sys
from pathlib import Path

import soundfile
import soxr
import torch
import transformers
from speechmos import dnsmos

from tests.support.references import mimi_tokens, silero_segments, whisper_generate

CODEBOOKS = 8


def main(folder: Path, whisper_folder: Path, mimi_folder: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transcribe = whisper_generate(whisper_folder, language="en", task="transcribe")
    mimi = transformers.MimiModel.from_pretrained(mimi_folder).eval()
    threads = torch.get_num_threads()

    with (folder / "script.jsonl").open("w") as output:
        for path, spans in json.loads((folder / "spans.json").read_text()).items():
            recording, rate_hz = soundfile.read(path, dtype="float32")
            silero_segments(recording)
            torch.set_num_threads(threads)  # Importing Silero's package limits torch to one thread.
            for start_s, end_s in spans:
                clip = recording[round(start_s * rate_hz) : round(end_s * rate_hz)]
                [tokens] = mimi_tokens(mimi, [soxr.resample(clip, rate_hz, mimi.config.sampling_rate)], CODEBOOKS)
                score = float(dnsmos.run(clip, rate_hz)["ovrl_mos"])
                row = {"transcript": transcribe(clip), "dnsmos": score, "tokens": tokens.tolist()}
                output.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
