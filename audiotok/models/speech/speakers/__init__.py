"""Tell speakers apart: find where the voice changes in a recording, and compare the voices of clips."""
