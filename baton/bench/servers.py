"""Runs workloads on several servers in turn, so that a noisy minute falls on them all."""

import argparse
from collections import defaultdict
from itertools import product
from urllib.parse import urlsplit

import aiohttp
import psutil
from rich.progress import Progress

from baton.bench.client import Client
from baton.bench.results import BenchError, Result, Run, summarize
from baton.bench.workloads import Workload

FrontEnd = dict[str, list[psutil.Process]]


async def _find_front_end(client: Client) -> FrontEnd:
    """The processes of a Baton on this machine, other than its workers."""
    port = urlsplit(client.url).port
    actors = (await client.get("/status"))["postprocess"]
    sockets = [s for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN]
    routers = {s.pid for s in sockets if s.laddr and s.laddr.port == port and s.pid}
    if not routers:
        raise BenchError(f"--cpu-time needs {client.url} to run on this machine, as this user.")
    return {
        "router": [psutil.Process(pid) for pid in routers],
        "postprocess": [psutil.Process(pid) for pid in {a["pid"] for a in actors} - routers],
    }


def _cpu_seconds(front_end: FrontEnd) -> dict[str, float]:
    return {role: sum(sum(p.cpu_times()[:2]) for p in found) for role, found in front_end.items()}


async def measure(
    options: argparse.Namespace, workloads: dict[str, Workload], progress: Progress
) -> list[Result]:
    headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
    async with aiohttp.ClientSession(
        headers=headers,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),  # servers drop idle connections
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=options.timeout),
    ) as http:
        clients = {url: Client(http, url, options.model) for url in options.urls}
        front_ends = {}
        for url, client in clients.items():
            await client.warm_up()
            front_ends[url] = await _find_front_end(client) if options.cpu_time else {}
        requests = sum(work.count * work.turns for work in workloads.values())
        bar = progress.add_task("", total=requests * len(clients) * options.repeats)
        runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
        for repeat, name, url in product(range(options.repeats), workloads, clients):
            progress.update(bar, description=f"{name} on {url}")
            before = _cpu_seconds(front_ends[url])
            replies = await clients[url].run(
                workloads[name], options.seed, repeat, lambda: progress.advance(bar)
            )
            tokens = max(sum(reply.tokens for reply in replies), 1)
            extras = {
                f"{role}_us_per_token": (seconds - before[role]) / tokens * 1e6
                for role, seconds in _cpu_seconds(front_ends[url]).items()
            }
            runs[name, url].append(Run(replies, extras))
    return [summarize(name, workloads[name], url, found) for (name, url), found in runs.items()]
