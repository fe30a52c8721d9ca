"""The `lm` export, which turns text and codec tokens into sequences of ids for a speech language model."""
