"""The `demur` command: loads the subcommands, and maps errors to messages and exit statuses."""

import importlib
import pkgutil
import re
import shlex

import click

from demur.cli import commands
from demur.cli.exit_statuses import EXIT_STATUSES

_KEYWORD_PARAMETER = re.compile(
    r"`(group_by|unit|max_group_size|(?:label|probability|prediction|confidence)_column"
    r"|url|deployment|model|certificate)"
    r"(?:=([\w.][\w. -]*))?`"
)


class LazyGroup(click.Group):
    """Imports a subcommand only when it is run or listed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return [module.name for module in modules if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader closed the pipe, as `head` does; click exits without a message.
        except tuple(EXIT_STATUSES) as error:
            click.echo(f"demur: {_KEYWORD_PARAMETER.sub(_format_option, str(error))}", err=True)
            ctx.exit(next(code for cls, code in EXIT_STATUSES.items() if isinstance(error, cls)))


def _format_option(match: re.Match[str]) -> str:
    """Spell a library parameter as its option: `group_by=COLUMN` becomes --group-by COLUMN."""
    option = "--" + match[1].replace("_", "-")
    return f"{option} {shlex.quote(match[2])}" if match[2] else option


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="demur")
def main() -> None:
    """Selective classification: serve an image classifier with certified error rates.

    \b
    Example:
      demur predict samples/tumor/*.jpg

    Exit status: 0 success, 1 a check failed, 2 bad input, 3 the targets cannot be certified.
    """
