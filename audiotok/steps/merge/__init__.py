"""The merge step joins the partitions of a corpus, merges rows that name the same clip, and finds duplicate audio."""
