"""Models and algorithms for speech: finding it, cutting it into clips, transcribing it and scoring its quality."""
