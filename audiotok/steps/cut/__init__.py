"""Many clips of one recording: at the pauses in its speech, or by its subtitles."""
