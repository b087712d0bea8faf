"""The exceptions that the command line reports without a traceback."""


class UserError(Exception):
    """An error in a recipe, file or model, which the user can correct. The command line prints it as one line."""


class StopRequested(KeyboardInterrupt):
    """Training stopped on SIGINT or SIGTERM. The argument is the signal number."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
