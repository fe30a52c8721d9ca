"""The clips themselves, for trainers that take audio."""
