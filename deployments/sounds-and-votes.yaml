# All five stages: captioned sounds for a diffusion model, and votes for DPO.
store: store
sources:
  - {table: clotho/clotho_captions_development.csv, audio: clotho/development, split: train}
  - {table: clotho/clotho_captions_validation.csv, audio: clotho/validation, split: val}
filters: {min_seconds: 0.5, max_seconds: 31}
stages:
  mel: {}
  codec: {model: kyutai/mimi, codebooks: 8}
  clap: {model: laion/clap-htsat-unfused, audio: true}
pairs: {table: votes.csv, audio: takes}  # prompt,chosen,rejected
exports:
  - {format: npy, to: out/npy}
  - {format: dpo, to: out/dpo}
