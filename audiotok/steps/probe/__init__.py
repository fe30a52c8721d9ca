"""What each record's audio is: the digest of its bytes, and the facts of its sound."""
