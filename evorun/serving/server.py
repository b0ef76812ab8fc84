"""Binds a socket, and runs uvicorn on it."""

import gc
import socket
from collections.abc import Callable

lazy import uvicorn

from evorun.errors import InputError
from evorun.learners.learner import OptionalDependency
from evorun.models.series_model import SeriesModel
from evorun.models.table_model import TableModel
lazy from evorun.serving.http_app import create_app

KEEP_ALIVE_SECONDS = 75  # above the 60 s of common proxies, which would reuse a closed connection
GC_THRESHOLD = 2000  # Python's default, which `main` raises for short commands


def serve_model(
    model: TableModel | SeriesModel, host: str, port: int, report_url: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. `report_url` is called once connections are accepted."""
    for module in ("fastapi", "uvicorn"):
        OptionalDependency(module, "serve").require()
    with _bind_socket(host, port) as listener:
        config = uvicorn.Config(
            create_app(model),
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        config.load()
        # Collections are short if they are frequent, and skip the imported modules.
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        listener.listen(config.backlog)
        address, bound_port = listener.getsockname()[:2]
        report_url(f"http://{f'[{address}]' if ':' in address else address}:{bound_port}")
        uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        message = f"cannot listen on --host {host!r} --port {port}: {reason}"
        raise InputError(message, code="address_unavailable") from None
    # Connections inherit this. Without it, each response's body waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
