"""Jobs made by hand."""

import pyarrow as pa
import soundfile

from audiotok.io import files
from audiotok.workers.jobs import AUDIO_COLUMNS, Job, PackedStage
from tests.corpus import sound


def job_on_clips(folder, stage, *names):
    rows = []
    for name in names:
        soundfile.write(path := str(folder / f"{name}.wav"), sound(name), 16_000)
        size, mark = files.stamp(path)
        rows.append(dict.fromkeys(AUDIO_COLUMNS) | {"key": name, "path": path, "size": size, "mark": mark})
    return Job(PackedStage.of(stage), str(folder / names[0]), pa.Table.from_pylist(rows))


def job_on_a_caption(prefix, stage):
    return Job(PackedStage.of(stage), str(prefix), pa.table({"key": ["key"], "caption": [""]}))
