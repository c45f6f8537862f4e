"""The one kind of error that the commands report themselves."""


class UsageError(Exception):
    """A wrong flag, setting or file. It is printed as one line, and the exit status is 2."""
