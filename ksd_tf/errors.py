"""Failures that the user can act on. The command line prints them without a traceback."""


class UserError(Exception):
    """Bad input or a bad environment. The message names the cause."""


class SettingsError(UserError, ValueError):
    """A setting, or a combination of settings, is not valid."""


class UnknownNameError(SettingsError):
    """A name, such as that of a loss from a plugin, is not registered."""


class PluginError(UserError):
    """A plugin does not exist, or failed when it was imported."""


class DataError(UserError, ValueError):
    """A dataset, its labels or a weights file cannot be used."""


class RunError(UserError):
    """A run directory cannot be opened or continued."""


class OutputError(RunError, SettingsError):
    """An output path cannot be written, or would change an input or someone else's files."""


class DivergedError(UserError):
    """Training reached a non-finite loss or weight."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
