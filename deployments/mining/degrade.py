"""Write each clip of a table as it is and under two levels of noise, with a table of these takes.

Usage: python degrade.py TABLE FOLDER
"""

import csv
import sys
from pathlib import Path

import numpy as np
import soundfile

import audiotok
from audiotok.pipeline.starter_recipe import open_guessed

SNRS_DB = (90, 20, 5)  # the first is as good as clean


def degrade(table: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0)
    with (folder / "takes.csv").open("w", newline="", encoding="utf-8") as file:
        takes = csv.writer(file)
        takes.writerow(["file_name", "prompt", "snr_db"])
        for record in open_guessed(table, "utf-8")[1].records():
            if not (record.uri and record.captions):
                print(f"Row {record.row} has no audio or no caption.", file=sys.stderr)
                continue
            samples, rate = audiotok.read_audio(record.uri)
            for snr_db in SNRS_DB:
                name = f"{record.row}-{snr_db}dB.flac"
                hiss = noise.normal(0, samples.std() * 10 ** (-snr_db / 20), len(samples))
                soundfile.write(folder / name, (samples + hiss).clip(-1, 1), rate)
                takes.writerow([name, record.captions[0], snr_db])


if __name__ == "__main__":
    degrade(sys.argv[1], Path(sys.argv[2]))
