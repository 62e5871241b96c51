"""The command line. Each module here defines one `command`, which imports NumPy and the core only when it runs."""

import importlib
import warnings
from typing import Any

import click

from replaystore import _messages, _progress
from replaystore.errors import ReplayStoreError

_COMMANDS = (
    *("demo", "record", "recover", "info", "stats", "verify", "edit", "log"),
    *("convert", "export", "copy", "merge", "report", "view"),
)


def _printable_lines(message: object) -> str:
    return "\n".join(map(_progress.printable, str(message).split("\n")))


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    """Print a warning without the source line that Python adds, or the colours that Gymnasium adds."""
    click.echo(f"Warning: {_printable_lines(click.unstyle(str(message)))}", err=True)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _progress.shown(), _messages.command_line(), warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone
        except (ReplayStoreError, OSError) as error:
            raise click.ClickException(_printable_lines(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="replaystore")
def main() -> None:
    """Record, inspect, convert and share episodes in Zarr stores."""
