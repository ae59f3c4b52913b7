"""Each way of installing serves a model from outside the checkout.

Compiling takes a while, so the ways that do are run only with BATON_ALL_INSTALLS=1.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.server import ROOT, Server

compiles = pytest.mark.skipif(
    not os.environ.get("BATON_ALL_INSTALLS"), reason="set BATON_ALL_INSTALLS=1"
)


def run(*command, **options):
    subprocess.run([*map(str, command)], check=True, **options)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Of the last commit, so that nothing built in the checkout can get in."""
    folder = tmp_path_factory.mktemp("sdist")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    build = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=folder / "clone")
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize(
    "way",
    ["no compiler", *(pytest.param(way, marks=compiles) for way in ("sdist", "wheel", "git"))],
)
def test_an_install_serves(way, sdist, tiny, tmp_path):
    pip, target, home = [sys.executable, "-m", "pip"], tmp_path / "target", tmp_path / "home"
    alone = ["--quiet", "--no-deps", "--no-cache-dir", "--no-build-isolation"]
    source = f"git+{ROOT.as_uri()}" if way == "git" else sdist
    if way == "wheel":
        run(*pip, "wheel", *alone, "--wheel-dir", tmp_path, sdist)
        source = next(tmp_path.glob("*.whl"))
    absent = {"CC": "no-such-compiler", "CXX": "no-such-compiler"} if way == "no compiler" else {}
    run(*pip, "install", *alone, "--target", target, source, env=os.environ | absent)
    home.mkdir()
    (home / "workers.py").write_text("raise SystemExit('shadowed')")
    command, env = [target / "bin" / "baton"], {"PYTHONPATH": str(target)}
    with Server(command=command, cwd=home, env=env, model=tiny, device="cpu") as server:
        assert server.client().ok(prompt="Hi", max_tokens=2)["usage"]["total_tokens"] > 1
        assert "<title>" in server.http.get("/").text
        (worker,) = server.members()
        mapped = {Path(region.path) for region in psutil.Process(worker["pid"]).memory_maps()}
        assert any(target in path.parents for path in mapped) == (not absent)
        assert worker["backend"] == ("reference" if absent else "cpu")
        assert ("slow path" in server.log) == bool(absent)
