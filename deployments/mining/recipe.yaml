# Mine preference pairs from real clips and noisy copies of them. First make the copies from a table of captioned clips:
#
#   python deployments/mining/degrade.py path/to/metadata.csv deployments/mining/takes
#   audiotok run deployments/mining/recipe.yaml
store: store
splits: {train: 0.9, val: 0.1}
stages:
  codec: {model: kyutai/mimi, codebooks: 8}
pairs:
  table: takes/takes.csv  # file_name,prompt,snr_db
  mine: {by: snr_db, better: higher, against: each, min_margin: 10}
  # To rank by CLAP instead, add `clap: {audio: true}` to the stages. These are Tango 2's thresholds:
  # mine: {chosen_no_worse_than: 0.45, rejected_no_worse_than: 0.40, min_margin: 0.05, max_margin: 0.35}
exports:
  - {format: dpo, to: out/dpo, layout: ragged}
