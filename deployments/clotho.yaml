# Prepare the Clotho dataset, in its downloaded layout, for a text-to-audio diffusion model.
store: store
sources:
  - {table: clotho/clotho_captions_development.csv, audio: clotho/development, split: train}
  - {table: clotho/clotho_captions_validation.csv, audio: clotho/validation, split: val}
  - {table: clotho/clotho_captions_evaluation.csv, audio: clotho/evaluation, split: test}
duplicates: drop_leaks
stages:
  mel: {}
  clap: {model: laion/clap-htsat-unfused, audio: true}
exports:
  - {format: npy, to: out/npy}
  - {format: report, to: out/report.html}
