"""Write three takes (versions) of each clip in a table: one clean and two noisy.

The takes are listed in FOLDER/takes.csv, from which recipe.yaml mines preference pairs.

Usage: python degrade.py TABLE FOLDER
"""

import csv
import sys
from pathlib import Path

import numpy as np
import soundfile

import audiotok
from audiotok.pipeline.starter_recipe import open_guessed

SNRS_DB = (90, 20, 5)  # signal-to-noise ratios; at 90 dB the noise is inaudible


def degrade(table: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    with (folder / "takes.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "prompt", "snr_db"])
        _, reader = open_guessed(table, "utf-8")
        for record in reader.records():
            if not (record.uri and record.captions):
                print(f"Row {record.row} has no audio or no caption.", file=sys.stderr)
                continue
            samples, rate = audiotok.read_audio(record.uri)
            for snr_db in SNRS_DB:
                name = f"{record.row}-{snr_db}dB.flac"
                noise_std = samples.std() * 10 ** (-snr_db / 20)
                noise = rng.normal(0, noise_std, len(samples))
                soundfile.write(folder / name, (samples + noise).clip(-1, 1), rate)
                writer.writerow([name, record.captions[0], snr_db])


if __name__ == "__main__":
    degrade(sys.argv[1], Path(sys.argv[2]))
