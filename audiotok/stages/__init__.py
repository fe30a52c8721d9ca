"""The contract that a stage keeps, and the built-in ones. A file put in this folder is found by itself."""
