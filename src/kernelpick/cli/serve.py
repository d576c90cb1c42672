"""`kernelpick serve`."""

import os
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes a free one.", show_default="8000")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Processes that answer requests.", show_default="1")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="cpu or cuda, for requests that name none.", show_default="cpu"),
    ] = None,
    learn: Annotated[
        bool, typer.Option("--learn", help="While idle, profile what is asked for, and retrain.")
    ] = False,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Listen beyond loopback without a key.")
    ] = False,
) -> None:
    """Answer selects and run kernels over HTTP.

    Each option can also be set in the environment, as KERNELPICK_PORT and so on. Keys and limits
    are set only there.
    """
    from ..service import server
    from ..service.settings import variable

    given = {"host": host, "port": port, "workers": workers, "device": device}
    for name, value in (given | {"learn": learn or None, "no_auth": no_auth or None}).items():
        if value is not None:
            os.environ[variable(name)] = str(value)
    server.serve()
