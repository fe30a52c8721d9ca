"""Get a stage's results for a partition: from the store where it has them, and otherwise from the workers."""
