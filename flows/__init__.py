"""The `audiotok` flow, and the ways to run and serve it."""
