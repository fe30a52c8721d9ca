"""Triton kernels for a GPU. In each, a row's result depends on that row alone, since every tile has one shape."""
