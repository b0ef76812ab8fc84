"""Exceptions and warnings that are shown to users without a traceback."""

Key = tuple[str | int, ...]


class EvorunError(Exception):
    """An error with a stable `code`, such as `unknown_key`, for programs and tests to match."""

    code: str


class InputError(EvorunError, ValueError):
    """An invalid spec, file or argument. `key` is the path of the spec key at fault, if any."""

    def __init__(self, message: str, key: Key = (), *, code: str) -> None:
        super().__init__(message)
        self.key = key
        self.code = code

    def with_default_key(self, key: Key) -> InputError:
        """Return a copy that has `key`, unless this error already has one."""
        return InputError(str(self), self.key or key, code=self.code)

    def with_location(self, location: str) -> InputError:
        """Return a copy whose message starts with `location`, such as a file name and line."""
        return InputError(f"{location}: {self}", self.key, code=self.code)


class RunError(EvorunError, RuntimeError):
    """A run that could not produce a model."""

    def __init__(self, message: str, *, code: str) -> None:
        super().__init__(message)
        self.code = code


class Interrupted(Exception):
    """The user stopped a run."""


class DataNotice(UserWarning):
    """A condition in the data that was handled, but that the user should know about."""
