# From long recordings, such as podcasts, audiobooks or calls, to clean and transcribed clips.
# It needs the speech extra: pip install '.[speech]'
store: store
sources:
  - audio: recordings                       # with or without .srt or .vtt files beside them
    cut: {min_seconds: 3, max_seconds: 20}
splits: {train: 0.98, val: 0.02}            # a recording's clips stay together
loudness: -23
stages:
  transcribe: {model: openai/whisper-large-v3-turbo}   # with no GPU, openai/whisper-base is far quicker
  quality: {}
  codec: {model: kyutai/mimi, codebooks: 8}
filters:
  where:                                    # `audiotok plan --measure` tells what other thresholds would keep
    cer: {max: 0.2}                         # of subtitles against what Whisper hears
    dnsmos: {min: 2.8}
    bandwidth_hz: {min: 4500}               # leave this out for calls
exports:
  - {format: jsonl, to: out/jsonl}
  - {format: report, to: out/report.html}
