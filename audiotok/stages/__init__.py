"""Stages compute a result for each clip or caption, such as codec tokens, an embedding or a transcript.

`base.py` defines what a stage must implement. Every module in this folder is imported automatically, so a new file
that calls `register_stage` adds a built-in stage.
"""
