"""The error of this package."""


class ExportError(ValueError):
    """A query, a folder or an installation that the caller can fix. The message names the cause."""
