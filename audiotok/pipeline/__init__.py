"""The steps of a run, as plain functions. `tasks` wraps them for Prefect, and `flows` puts them in order."""
