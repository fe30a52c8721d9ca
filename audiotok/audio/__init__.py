"""Decode audio files into samples, and compute spectra, loudness and acoustic fingerprints from the samples."""
