"""The pairs step turns votes, and scored takes of a prompt, into chosen/rejected pairs for preference training."""
