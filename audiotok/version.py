"""The version of audiotok. Raise it with each release. The build and every new manifest read it from here."""

__version__ = "0.2.0"
