"""Read a published version, clip by clip or as a stream for PyTorch."""
