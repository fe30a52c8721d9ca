"""Account for every row, and write a version if the account is right and the gates let it through."""
