"""Where the partitions meet: rows of one clip become one, and copies of one sound are found."""
