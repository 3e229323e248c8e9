"""Clocks, peak memory, and rows of a Markdown table."""

import json
import subprocess
import sys
import time
import tracemalloc

# Linux's high-water mark for this process alone: ru_maxrss can inherit the parent's.
_REPORT = """
import json, re, time
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
print(json.dumps([seconds, peak]))
"""


def best_time(work, repeats=5):
    """The least wall-clock time of several runs, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def allocated(work):
    """The most megabytes that `work` holds at once, beyond what was there before."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def in_fresh_process(setup, work):
    """The seconds that `work` takes, and the whole process's peak memory in megabytes."""
    code = f"import offline_eval as oe, numpy as np\n{setup}\n{_REPORT.format(work=work)}"
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def header(*names):
    row(*names)
    row(*["---"] * len(names))


def row(*cells):
    texts = (f"{x:,.0f}" if isinstance(x, float) and x >= 100 else x for x in cells)
    print("|", " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in texts), "|")
    sys.stdout.flush()
