"""The speaker step, which runs the `speaker` stage and names the speakers of the clips that have no name."""
