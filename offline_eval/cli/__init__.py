"""The command line. Each command parses, calls the library and prints."""

import sys

import typer

from offline_eval.errors import InputError, MissingExtraError

app = typer.Typer(
    help="Estimate what a policy would earn from episodes that another policy logged.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main(args: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one line on standard error and exit status 1."""
    try:
        app(args, prog_name="offline-eval")
    except (InputError, MissingExtraError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
