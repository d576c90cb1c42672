"""The `kernelpick` command. Each module here that defines `app` adds its commands."""

import importlib
import pkgutil
import sys
import warnings
from typing import Annotated, Any

import typer

from .. import __version__
from ..kernels.errors import KernelpickError
from ..selector.text.terminal import printable
from ._output import echo


def _show_version(asked: bool) -> None:
    if asked:
        echo(f"kernelpick {__version__}")
        raise typer.Exit


def command() -> typer.Typer:
    root = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @root.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", callback=_show_version, help="Print the version.")
        ] = False,
    ) -> None:
        """Picks the fastest kernel for a neural network's layer of any shape, and runs it."""

    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            app = getattr(importlib.import_module(f"{__name__}.{module.name}"), "app", None)
            if isinstance(app, typer.Typer):
                root.add_typer(app)
    return root


def _show_warning(message: Warning | str, *_origin: Any, **_options: Any) -> None:
    echo(f"kernelpick: warning: {message}", err=True)


def main() -> None:
    shown_before, warnings.showwarning = warnings.showwarning, _show_warning
    try:
        command()(prog_name="kernelpick")
    except KernelpickError as error:
        sys.exit(printable(f"kernelpick: {error}"))
    finally:
        warnings.showwarning = shown_before
