"""The one exception that callers are expected to show to a person."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause and the fix."""
