"""Thin Prefect tasks. They add retries, cache keys and artifacts to the library's steps, and pass no arrays."""
