"""Runs the `demur` command in the test process."""

from click.testing import CliRunner

from demur.cli.main import main


def run_demur(*arguments, **environment):
    """Return click's result. Keyword arguments are environment variables; None unsets one."""
    return CliRunner(env=environment).invoke(main, map(str, arguments), catch_exceptions=False)
