"""Every kernel compiles for Ampere and Hopper, fits the card, and compiles only once."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from workers.backends import cuda

# A block's shared memory. For 80 it is that of sm_86 and sm_89, which is less than the A100's.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def compilers():
    """In processes of their own, side by side, since this one may have chosen the interpreter."""
    command = [sys.executable, "-m", "tests.workers.backends.cuda.compile_kernels"]
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "cwd": Path(__file__).parents[4]}
    return {
        sm: subprocess.Popen([*command, str(sm)], stdout=subprocess.PIPE, **options)
        for sm in SHARED_BYTES
    }


@pytest.mark.parametrize("sm", SHARED_BYTES)
def test_kernels_compile(compilers, sm):
    kernels = [json.loads(line) for line in compilers[sm].communicate()[0].splitlines()]
    assert compilers[sm].returncode == 0
    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"@triton\.jit\([^)]*\)\ndef (\w+)", source))
    assert {kernel["name"] for kernel in kernels} == launched
    for kernel in kernels:
        assert kernel["first_call"], kernel
        assert kernel["shared"] <= SHARED_BYTES[sm], kernel
        # Attention parks the folded lanes in local memory, which costs nothing outside its loop.
        assert kernel["share_of_spills"] < 0.02, kernel
        if kernel["name"] in ("_matmul", "_attend"):
            assert kernel["mma"] == [{80: "mma", 90: "wgmma"}[sm]], kernel
            assert kernel["pipelined"], kernel
