"""Everything that reads a published version: the dataset and its loader, the exports and the report."""
