"""Read a published version of a dataset, clip by clip or as a stream for PyTorch."""
