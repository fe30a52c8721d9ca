"""The models that stages run: audio codecs, text and audio embedders, and speech models.

This package also finds a model's files, hashes them, and reads them without running any code that they contain.
"""
