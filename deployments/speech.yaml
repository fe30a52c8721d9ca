# Prepare a text-to-speech corpus. All clips of a speaker go to the same split.
store: store
sources:
  - table: speech/metadata.csv  # file_name,text,speaker
    columns: {group: speaker}
splits: {train: 0.95, val: 0.05}
filters: {min_seconds: 1, max_seconds: 30, min_rms_db: -50, max_clipped: 0.001}
duplicates: drop
stages:
  codec: {model: kyutai/mimi, codebooks: 8}
exports:
  - {format: jsonl, to: out/jsonl}
  - {format: report, to: out/report.html}
