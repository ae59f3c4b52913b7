"""Starts a private Ray on loopback, or joins a cluster, so that Ray contacts no one else."""

import contextlib
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zmq

from protocol.errors import StartupError
from protocol.messages import Network

OBJECT_STORE_BYTES = 2**30  # only KV blocks in transit live there, and pages are used on demand


def quiet_environment(home: Path) -> dict[str, str]:
    """The variables under which Ray's own processes must start.

    Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless its
    home holds a bootstrap config. Actors get the real home back from `BATON_HOME`.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "BATON_HOME": str(Path.home()),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # it would run the model below every other process
    }


@contextlib.contextmanager
def ray_session(address: str | None, num_actors: int) -> Iterator[Network]:
    """Call this on the main thread, before anything imports Ray: its children die with it."""
    real_home = str(Path.home())
    with tempfile.TemporaryDirectory(
        prefix="baton-", dir="/tmp", ignore_cleanup_errors=True
    ) as name:
        directory = Path(name)  # under /tmp, since a socket's path must be short
        os.environ.update(quiet_environment(directory))
        if address is None:
            (directory / "token").write_text(secrets.token_hex(32))
            os.environ.pop("RAY_AUTH_TOKEN", None)
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(directory / "token")
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps it on loopback
        else:
            os.environ["HOME"] = real_home  # a driver that only joins asks no one
        import ray

        try:
            # Ray puts the driver's folder first on the actors' import path, where a user's
            # `workers.py` would shadow ours.
            with contextlib.chdir(directory):
                _connect(address, directory, num_actors)
            os.environ["HOME"] = real_home
            if address is None:
                yield Network(directory=name)
            else:
                public, secret = zmq.curve_keypair()
                yield Network(None, ray.util.get_node_ip_address(), public, secret)
        finally:
            ray.shutdown()


def _connect(address: str | None, directory: Path, num_actors: int) -> None:
    import ray

    try:
        if address is not None:
            ray.init(address, logging_level=logging.ERROR)
            return
        ray.init(
            "local",
            num_cpus=num_actors,  # it starts a process for each, which the actors then take
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(directory),
        )
    except Exception as error:
        action = f"join the Ray cluster at {address}" if address else "start Ray"
        raise StartupError(f"cannot {action}: {error}") from error
