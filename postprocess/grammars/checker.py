"""Has grammars tried in child processes, where no grammar can stall or crash the streams."""

import contextlib
import re
import signal
import subprocess
import sys
from queue import LifoQueue
from typing import Any

import msgspec

from postprocess.grammars import trial
from postprocess.grammars.trial import Trial, Verdict
from protocol.messages import Vocabulary

COMPILE_SECONDS = 5.0  # for all the grammars of one request
MAX_PROCESSES = 2  # each starts when it is first needed

_SOURCE_EXCERPT = re.compile(r"\n *\d+ \| .*|\n<non-verbose/>.*", re.DOTALL)


class Checker:
    """For any number of threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._idle: LifoQueue[subprocess.Popen[bytes] | None] = LifoQueue()
        for _ in range(MAX_PROCESSES):
            self._idle.put(None)

    def check(self, parts: list[dict[str, Any]], seconds: float) -> Verdict:
        too_slow = Verdict(seconds, error=f"compiling takes more than {COMPILE_SECONDS:g} seconds")
        if seconds <= 0:
            return too_slow
        question = msgspec.json.encode(Trial(parts, seconds)) + b"\n"
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                process = self._start()
                question = msgspec.json.encode(self._vocabulary) + b"\n" + question
            assert process.stdin and process.stdout
            process.stdin.write(question)
            process.stdin.flush()
            if not (answer := process.stdout.readline()):
                process.communicate()
                if process.returncode == -signal.SIGPROF:
                    return too_slow
                return Verdict(seconds / 2, error="it is too large or too deep to compile")
        finally:
            self._idle.put(process)
        verdict = msgspec.json.decode(answer, type=Verdict)
        verdict.error = verdict.error and _brief(verdict.error)
        return verdict

    def _start(self) -> subprocess.Popen[bytes]:
        # By path and with -P, so that it imports nothing from a folder of the user's. It ends
        # when its input does, which is also when this process dies; Ctrl-C is not for it.
        command = [sys.executable, "-P", trial.__file__]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)

    def close(self) -> None:
        for process in filter(None, list(self._idle.queue)):
            with contextlib.suppress(ValueError):  # it has died, and is closed already
                process.communicate()


def _brief(error: str) -> str:
    line = " ".join(_SOURCE_EXCERPT.sub("", error).split())
    line = line.replace("NoExtensionBias", "no output can match it")
    return line if len(line) < 400 else f"{line[:200]} ... {line[-200:]}"
