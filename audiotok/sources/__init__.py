"""Ingest: from users' tables and folders to records, one for each use of a piece of audio."""
