"""What the Ray actors of both kinds do before their service starts."""

import os
import socket
import sys

import ray
from msgspec import structs

from protocol.messages import Launch


class Shell:
    """The router's process imports the subclasses, so they import their services late."""

    def __init__(self) -> None:
        self.node = ray.util.get_node_ip_address()

    def place(self) -> tuple[int, str, int]:
        """This actor's pid, its node, and a port that is free there."""
        with socket.create_server((self.node, 0)) as probe:
            return os.getpid(), self.node, probe.getsockname()[1]

    def settle(self, launch: Launch) -> Launch:
        """Take the operator's home and folder, and bind on this node."""
        os.environ["HOME"] = os.environ.get("BATON_HOME") or os.path.expanduser("~")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        if os.path.isdir(launch.folder):
            os.chdir(launch.folder)
            if launch.settings.logits_processors:
                sys.path.append(launch.folder)  # last, so that nothing there shadows a package
        return structs.replace(launch, network=structs.replace(launch.network, host=self.node))
