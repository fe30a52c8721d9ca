"""The `audio` export, which writes the clips as audio files, for trainers that read audio and not tokens."""
