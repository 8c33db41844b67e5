"""The errors that meanbit raises on purpose."""

import importlib
from types import ModuleType


class MeanbitError(Exception):
    """The base of every error that meanbit raises on purpose."""


class InputError(MeanbitError, ValueError):
    """The input or request cannot be served. Nothing was written."""


class BadRow(InputError):
    """One vector cannot be used. A caller that knows the rows' ids can name it."""

    def __init__(self, name: str, row: int, fault: str) -> None:
        super().__init__(name, row, fault)
        self.row, self.fault = row, fault

    def __str__(self) -> str:
        return f"{self.args[0]}: row {self.row} {self.fault}"


class SpaceError(InputError):
    """A Space is missing, damaged, or not the one that the data was written with."""


class CheckFailed(MeanbitError):
    """The input was fine, but a check on the data did not pass."""


class MissingExtra(MeanbitError, ImportError):
    """An optional package is not installed."""


def require(module: str, *, extra: str) -> ModuleType:
    """Import an optional module, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs the package that provides {error.name!r}. "
            f'In your clone of meanbit, run: pip install ".[{extra}]"'
        ) from error
