"""The exceptions that users are meant to read."""


class Refusal(RuntimeError):
    """A start-up refusal. Its message says what was found, why it cannot work, and the cure."""


class Unbuildable(Refusal):
    """One definition of a model has failed. Another may work."""
