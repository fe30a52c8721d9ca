"""The ledger and publish steps account for every input row, run the quality gates, and write a new version."""
