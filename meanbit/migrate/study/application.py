"""Measuring a collection in a new process, as an application runs it."""

import io
import json
import subprocess
import sys

import numpy as np

from meanbit.adapters.contract import Application
from meanbit.core.checks import Floats
from meanbit.core.errors import CheckFailed

# RAM is read early: later, it would count vectors that are on disk and merely cached.
_MEASURING = """
import io, json, os, resource, sys, time, numpy
queries, times = numpy.load(io.BytesIO(sys.stdin.buffer.read())), []
for query in queries[:5]:
    search(query)
if os.path.exists("/proc/self/statm"):
    ram = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
else:
    ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for query in [*queries] * 3:
    start = time.perf_counter()
    search(query)
    times.append(time.perf_counter() - start)
    if sum(times) > 2:
        break
print(json.dumps([ram, 1000 * float(numpy.median(times))]))
"""


def run(application: Application, queries: Floats) -> tuple[int, float]:
    """The process's bytes of RAM, and the milliseconds of one search."""
    np.save(given := io.BytesIO(), queries)
    program = [sys.executable, "-P", "-c", application.program + _MEASURING]
    ended = subprocess.run(program, input=given.getvalue(), capture_output=True)
    if ended.returncode:
        said = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckFailed(f"a new process could not search the collection: {said}")
    ram, milliseconds = json.loads(ended.stdout.splitlines()[-1])
    return ram, milliseconds


def disk_bytes(application: Application) -> int:
    """The blocks in use, since Qdrant's files have holes."""
    files = (file for path in application.paths for file in (path, *path.rglob("*")))
    return sum(512 * file.stat().st_blocks for file in files if file.is_file())
