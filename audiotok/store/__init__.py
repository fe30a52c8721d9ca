"""The store is the folder or S3 prefix that holds the stages' results and the published versions of a dataset.

Results are keyed by the content of their inputs, and versions point at them. docs/architecture.md lists the files.
"""
