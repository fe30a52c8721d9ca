"""This package turns a recipe into a run, runs or plans it without Prefect, and summarises what it did."""
