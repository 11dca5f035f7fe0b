"""The error that the command line shows as a message, with no traceback."""


class UserError(ValueError):
    """Input, settings or files that the caller can fix. The message names the cause and the fix."""
