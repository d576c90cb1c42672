"""The exception tree."""


class KernelpickError(Exception):
    """Base of every error that kernelpick raises."""


class ProblemError(KernelpickError, ValueError):
    """A problem, constraint or option breaks a rule. `field` names the culprit."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class OperandError(KernelpickError, ValueError):
    """An array has the wrong kind, shape or dtype."""


class NoKernelError(KernelpickError, ValueError):
    """The forced kernel, or every kernel, is ruled out."""


class DeviceError(KernelpickError):
    """A device is unknown, absent or failing."""


class DataError(KernelpickError):
    """A file, a model or the database cannot be used."""


class KernelpickWarning(UserWarning):
    """Stored state was passed over, and the next source answered."""
