"""Triton kernels for a GPU.

Each kernel uses tiles of one fixed shape, so a row's result does not depend on which other rows share the batch.
"""
