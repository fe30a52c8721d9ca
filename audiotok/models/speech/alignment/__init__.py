"""Find where each sentence of a recording is spoken, from Whisper's timed words and, if there is one, a known text."""
