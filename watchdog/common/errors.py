"""Errors that are no fault of the program. Their messages may be shown and logged."""


class UserError(Exception):
    """The command line prints the message as one line, with no traceback, and exits with 2."""


class Unavailable(Exception):
    """The work cannot be done now, as on a host that is short of something."""
