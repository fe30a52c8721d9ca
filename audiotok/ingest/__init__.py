"""From sources and pair tables to records, counted and cut into partitions."""
