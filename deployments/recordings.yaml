# Cut long recordings, such as podcasts, audiobooks or calls, into clean, transcribed clips.
# This recipe needs the speech extra: pip install '.[speech]'
store: store
sources:
  - audio: recordings                       # a recording may have an .srt, .vtt or .rttm file next to it
    cut: {min_seconds: 3, max_seconds: 20, speakers: true}   # each clip has one speaker
splits: {train: 0.98, val: 0.02}            # all clips of a recording go to the same split
loudness: -23
stages:
  transcribe: {model: openai/whisper-large-v3-turbo}   # without a GPU, openai/whisper-base is much faster
  quality: {}
  codec: {model: kyutai/mimi, codebooks: 8}
filters:
  where:                                    # `audiotok plan --measure` shows what other thresholds would keep
    cer: {max: 0.2}                         # the character error rate between the subtitles and Whisper's transcript
    dnsmos: {min: 2.8}
    bandwidth_hz: {min: 4500}               # remove this for telephone calls
exports:
  - {format: jsonl, to: out/jsonl}
  - {format: report, to: out/report.html}
