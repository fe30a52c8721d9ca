"""The edits file, a table in which users drop or keep clips, and correct their text or their speaker."""
