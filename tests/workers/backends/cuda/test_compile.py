"""Every kernel compiles for Ampere and Hopper, fits the card, and compiles only once."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workers.backends.cuda.compile_kernels import shared_bytes
from workers.backends import cuda

CAPABILITIES = (80, 90)


@pytest.fixture(scope="module")
def compilers():
    """In processes of their own, side by side, since this one may have chosen the interpreter."""
    command = [sys.executable, "-m", "tests.workers.backends.cuda.compile_kernels"]
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "cwd": Path(__file__).parents[4]}
    return {
        sm: subprocess.Popen([*command, str(sm)], stdout=subprocess.PIPE, **options)
        for sm in CAPABILITIES
    }


@pytest.mark.parametrize("sm", CAPABILITIES)
def test_kernels_compile(compilers, sm):
    kernels = [json.loads(line) for line in compilers[sm].communicate()[0].splitlines()]
    assert compilers[sm].returncode == 0
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"@triton\.jit\([^)]*\)\ndef (\w+)", source))
    assert {kernel["name"] for kernel in kernels} == launched
    for kernel in kernels:
        assert kernel["first_call"], kernel
        assert kernel["shared"] <= shared_bytes(sm), kernel
        assert kernel["starts_early"] == kernel["waits"], kernel
        # Attention parks the folded lanes in local memory, which costs nothing outside its loop.
        assert kernel["share_of_spills"] < 0.02, kernel
        if kernel["name"] in ("_matmul", "_attend"):
            assert kernel["mma"] == ["wgmma" if sm == 90 and kernel["rows"] >= 64 else "mma"], (
                kernel
            )
            assert kernel["pipelined"], kernel
            assert kernel["starts_early"] == (sm == 90), kernel
