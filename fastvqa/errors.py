"""The one exception whose message is meant for the user."""


class InputError(ValueError):
    """Something that the user can put right. Commands print the message without a traceback."""
