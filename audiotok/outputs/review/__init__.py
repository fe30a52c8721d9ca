"""The review page, on which people listen to a version's clips and edit them. The page itself is in `static/`."""
