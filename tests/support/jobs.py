"""Make jobs by hand, without a run."""

import pyarrow as pa
import soundfile

from audiotok.io import files
from audiotok.runtime.workers.jobs import AUDIO_COLUMNS, Job, PickledStage
from tests.support.corpus import sound


def job_on_clips(folder, stage, *names):
    rows = []
    for name in names:
        soundfile.write(path := str(folder / f"{name}.wav"), sound(name), 16_000)
        size, mark = files.stat(path)
        rows.append(dict.fromkeys(AUDIO_COLUMNS) | {"key": name, "path": path, "size": size, "mark": mark})
    return Job(PickledStage.from_stage(stage), str(folder / names[0]), pa.Table.from_pylist(rows))


def job_on_a_caption(prefix, stage):
    return Job(PickledStage.from_stage(stage), str(prefix), pa.table({"key": ["key"], "caption": [""]}))
