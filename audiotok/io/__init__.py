"""Read and write files on a local disk or on S3, and query tables that do not fit in memory.

Nothing in this package knows about audio.
"""
