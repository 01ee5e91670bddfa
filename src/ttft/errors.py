"""Errors whose message is meant for the user, with the exit status that each one earns."""


class TtftError(Exception):
    exit_status = 1


class InputError(TtftError):
    """Bad usage, or a file that can't be used."""

    exit_status = 2


class EndpointError(TtftError):
    """The endpoint can't be measured."""
