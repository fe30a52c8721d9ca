"""The store: results by content, and the versions that point at them. docs/architecture.md has its layout."""
