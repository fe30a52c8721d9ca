"""Mimi's encoder, as in Défossez et al., "Moshi": seanet.py, transformer.py, then the quantizers in encoder.py."""
