"""The real router behind an API key, with no model, so that it starts at once."""

import contextlib
import socket
import threading

import uvicorn

from protocol.settings import ServerSettings
from router.app import create_app
from router.metrics import Metrics

KEY = "sésame"


@contextlib.contextmanager
def locked_router():
    """Yields its URL."""
    app = create_app([], ServerSettings(api_key=(KEY,)), Metrics(), "0")
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
