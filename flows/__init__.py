"""This package has the `audiotok` Prefect flow, and the ways to run it and to serve it."""

import os

# Arrow's default allocator keeps a heap for each thread, and each task has its own thread, so memory would grow.
# Arrow reads this variable once, when it is imported.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
