# Turn preference votes into pairs, and export them for DPO training.
store: store
pairs: {table: votes.csv, audio: takes}  # prompt,chosen,rejected or prompt,audio_a,audio_b,preference
splits: {train: 0.9, val: 0.1}
filters: {max_seconds: 60}
stages:
  codec: {model: kyutai/mimi, codebooks: 8}
exports:
  - {format: dpo, to: out/dpo, layout: ragged}
  - {format: report, to: out/report.html}
