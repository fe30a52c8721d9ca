"""The ingest step, which reads a recipe's tables, folders and archives into records.

A record is one use of an audio file, or one row that could not be read (see `record.py`). Ingest never decodes audio.

    open_sources.py     creates a reader for each source: a `ClipReader`, a `VoteReader` or a `FolderReader`
    formats/            parses CSV, JSON, Parquet, WebDataset, Kaldi and other tables into rows
    clip_layout.py      decides which column holds the audio, the caption, the speaker and so on
    read_sources.py     runs the readers, finds the audio files, and splits the records into partitions
    sidecars.py         finds and reads the files beside a recording, such as its subtitles
"""
