"""Run one command. Results go to standard output; progress and errors go to standard error."""

import contextlib
import json
import logging
import signal
import sqlite3
import sys

import ksd_tf
from ksd_tf.cli.parser import COMMANDS, parse_arguments, parse_plugins
from ksd_tf.errors import Interrupted, SettingsError, UserError
from ksd_tf.reports.text import escape_control_characters
from ksd_tf.runtime.plugins import load_plugin

log = logging.getLogger("ksd_tf")


class ConsoleHandler(logging.Handler):
    """Writes messages to standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(escape_control_characters(record.getMessage()), sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv`), and return its exit status."""
    log.handlers, log.propagate = [ConsoleHandler()], False
    log.setLevel(logging.INFO)
    try:
        output = _run_command(arguments)
    except UserError as error:
        return _report_error(str(error), 2 if isinstance(error, SettingsError) else 1)
    except OSError as error:
        return _report_error(
            f"{error.strerror}: {error.filename}" if error.filename else str(error)
        )
    except sqlite3.Error as error:
        return _report_error(f"The image cache cannot be used ({error}). It is safe to delete.")
    except MemoryError:
        return _report_error("Out of memory. Lower --count, --batch-size, --width or --resolution.")
    except KeyboardInterrupt as interrupt:
        log.error(str(interrupt) or "Interrupted.")
        if isinstance(interrupt, Interrupted):
            return 128 + interrupt.signal_number
        return 128 + signal.SIGINT

    with contextlib.suppress(BrokenPipeError):
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return 0


def _run_command(arguments: list[str] | None) -> str:
    plugins, arguments = parse_plugins(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # whatever plugins and libraries print
        for plugin in plugins:
            load_plugin(plugin)
    name, values = parse_arguments(arguments)
    as_json = values.pop("json", False)
    with contextlib.redirect_stdout(sys.stderr):
        result = getattr(ksd_tf, COMMANDS[name].function)(**values)

    from ksd_tf.cli.summaries import summarize

    return json.dumps(result) if as_json else escape_control_characters(summarize(name, result))


def _report_error(message: str, exit_status: int = 1) -> int:
    log.error(f"Error: {message}")
    return exit_status
