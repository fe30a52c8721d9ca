"""Models' files: finding them, naming them by content, and reading them without running any code of theirs."""
