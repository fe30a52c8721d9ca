"""Run stages in worker processes: one a core, and one a GPU."""
