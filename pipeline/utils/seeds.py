"""The independent random streams derived from a recipe's `seed`."""

from enum import IntEnum, unique


@unique
class SeedStream(IntEnum):
    """The second element of a NumPy seed sequence, as in `(seed, SeedStream.ROLLOUT, step)`.

    Resuming a stored run exactly depends on these values.
    """

    ROLLOUT = 1
    MINIBATCHES = 2
    VALIDATION = 3
    ANNOTATION = 4
    COMPARISON = 5
