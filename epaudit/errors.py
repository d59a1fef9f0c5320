"""The one exception that callers see."""


class EpauditError(Exception):
    """The audit cannot proceed. The message names the cause and the fix."""
