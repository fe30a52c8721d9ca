"""Format lengths of time for people to read."""


def format_duration(hours: float) -> str:
    """Return a duration in the largest unit that fits, such as "2.5 h", "3.0 min" or "12.0 s"."""
    if hours >= 1:
        return f"{hours:,.1f} h"
    if hours >= 1 / 60:
        return f"{hours * 60:.1f} min"
    return f"{hours * 3600:.1f} s"
