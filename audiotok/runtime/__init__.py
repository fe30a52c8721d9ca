"""This package runs a stage: it looks results up in the store, and has worker processes compute the missing ones."""
