"""The two failures that users see as a message rather than a traceback."""


class Fp4mixError(Exception):
    """The work failed. The message names the cause and the remedy. The command exits with 1."""


class InputError(Fp4mixError):
    """The input was refused. The command exits with 2."""
