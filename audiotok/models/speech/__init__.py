"""Models and measures of speech: where it is, what it says, and how clean it is."""
