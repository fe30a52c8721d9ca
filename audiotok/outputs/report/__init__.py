"""The report: one self-contained HTML page with a version's statistics, and a few clips to look at and listen to."""
