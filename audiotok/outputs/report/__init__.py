"""One page to look at and listen to, which needs no network."""
