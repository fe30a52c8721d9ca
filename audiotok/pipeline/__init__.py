"""A recipe made ready to run, the steps in order without Prefect, and what a run says of itself."""
