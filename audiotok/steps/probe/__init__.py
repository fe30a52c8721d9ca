"""The probe step finds out what each record's audio is: the digest of its bytes, its length and its level."""
