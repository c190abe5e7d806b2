"""Samples a tool's processes with Linux's perf."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .tools import Tool

# Stacks take far more room and time than single addresses do.
SAMPLES_A_SECOND, STACKS_A_SECOND = 2000, 300


@dataclass
class Sample:
    """What one thread was doing for `milliseconds`."""

    milliseconds: float
    process: int
    thread: int
    thread_name: str
    # Each function with its file, the innermost first.
    stack: list[str]


@contextmanager
def sampled(tool: Tool, samples: list[Sample], *, with_stacks: bool) -> Iterator[None]:
    """Runs the tool's daemon, if it has one, and adds the samples of its program meanwhile."""
    data = tool.folder / "perf.data"
    rate = STACKS_A_SECOND if with_stacks else SAMPLES_A_SECOND
    record = ["perf", "record", "-q", "-a", "-e", "cpu-clock", "-F", str(rate), "-o", str(data)]
    record += ["--call-graph", "dwarf,32768"] * with_stacks
    # The child's first line says that sampling has begun.
    with subprocess.Popen(
        [*record, "--", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as perf:
        if not (perf.stdout and perf.stdout.readline()):
            raise SystemExit("perf cannot sample here; run this as root")
        with tool.running():
            yield
    script = ["perf", "script", "-i", str(data), "--no-inline", "-F", "comm,pid,tid,ip,sym,dso"]
    output = subprocess.run(script, check=True, capture_output=True, text=True).stdout
    found: list[Sample] = []
    for line in output.splitlines():
        if head := re.match(r"(.*?) +(\d+)/(\d+)", line):
            found.append(Sample(1000 / rate, int(head[2]), int(head[3]), head[1].strip(), []))
            line = line[head.end() :]
        if line.strip() and found:
            found[-1].stack.append(line.split(maxsplit=1)[1])
    program = f"({tool.program})"
    ours = {it.process for it in found if any(call.endswith(program) for call in it.stack)}
    samples.extend(sample for sample in found if sample.process in ours and sample.stack)
