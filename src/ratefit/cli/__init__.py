"""The command line. Each command is `command` in a module of its name, loaded only when it is called."""

import gc
import importlib
import io
import sys
from typing import Any

import click

from ratefit.errors import RatefitError
from ratefit.version import __version__
lazy from ratefit.cli.messages import rewrite_message
lazy from ratefit.presentation.tables import escape_control_characters

COMMANDS = (
    "demo",
    "fit",
    "bayes",
    "summary",
    "estimate",
    "compare",
    "cross-validate",
    "predict",
    "rates",
    "person-time",
    "standardize",
    "smr",
)
PARAMETERS_KEY = "ratefit.parameters"  # in `Context.meta`: those of the running command, for error messages


class CommandError(click.ClickException):
    exit_code = 2

    def format_message(self) -> str:
        return "\n".join(map(escape_control_characters, self.message.split("\n")))


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Imports allocate many objects and no garbage; collection would take a tenth of a small run.
        gc.disable()
        try:
            command: click.Command = importlib.import_module(
                f"{__name__}.{cmd_name.replace('-', '_')}"
            ).run_command
        finally:
            gc.freeze()
            gc.enable()
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        invoked = (
            command.commands.get(arguments[0]) if isinstance(command, click.Group) and arguments else command
        )
        ctx.meta[PARAMETERS_KEY] = list(invoked.params if invoked else ())
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits without a message
        except RatefitError as error:
            raise CommandError(rewrite_message(str(error), ctx.meta.get(PARAMETERS_KEY, ()))) from None
        except OSError as error:
            raise CommandError(
                f"{error.filename}: {error.strerror}." if error.filename else str(error)
            ) from None
        except MemoryError:
            raise CommandError("There is not enough memory to run the command.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(130)


@click.group(
    cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="ratefit")
def main() -> None:
    """Event-rate regression: counts and exposure in, rate ratios out.

    Run `ratefit COMMAND --help` for a command's options and examples.
    """
    # A pipe on Windows, or a legacy locale, could not otherwise encode every label.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
