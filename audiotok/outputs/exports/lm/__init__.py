"""Sequences of ids for a language model that speaks."""
