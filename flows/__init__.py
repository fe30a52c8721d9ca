"""The `audiotok` flow, and the ways to run and serve it."""

import os

# Arrow's own allocator keeps a heap for each thread, and each task has a thread. It reads this once, as it loads.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
