"""From votes and scored takes to pairs that a preference run can trust."""
