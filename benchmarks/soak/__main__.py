import argparse
import contextlib
import os
import resource
import signal
import sys
from collections import Counter

from benchmarks import page
from benchmarks.soak import mix, overload, restarts

_FAILURES_SHOWN = 20

parser = argparse.ArgumentParser("python -m benchmarks.soak")
parser.add_argument("--only", choices=["mix", "restarts", "overload"], help="one of the three parts")
parser.add_argument("--minutes", type=float, default=15, help="the length of the mix; the restarts take a fifth")
parser.add_argument("--frontends", type=int, help="the server's setting; with more than one, the mix kills them too")
parser.add_argument("--seed", type=int, default=0, help="of the tenants' choices; timing still varies")
parser.add_argument("--rounds", type=int, default=3, help="how often each overload is offered")
parser.add_argument("--seconds", type=float, default=4, help="for how long")
parser.add_argument("--record", action="store_true", help="write the tables into benchmarks/results.md")
arguments = parser.parse_args()


def _recording(part, flags):
    flags += f" --frontends {arguments.frontends}" if arguments.frontends else ""
    method = f"`make soak ARGS='--only {part} {flags} --seed {arguments.seed} --record'`"
    return page.recording(part, method) if arguments.record else contextlib.nullcontext()


if arguments.frontends is not None:
    os.environ["TENSORPIER_FRONTENDS"] = str(arguments.frontends)
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
failures = []
if arguments.only in (None, "mix"):
    with _recording("mix", f"--minutes {arguments.minutes:g}"):
        failures += mix.run(60 * arguments.minutes, arguments.seed)
        print(f"\nFailed checks: {len(failures)}.")
if arguments.only in (None, "restarts"):
    with _recording("restarts", f"--minutes {arguments.minutes:g}"):
        failures += (found := restarts.run(12 * arguments.minutes, arguments.seed))
        print(f"\nFailed checks: {len(found)}.")
if arguments.only in (None, "overload"):
    with _recording("overload", f"--rounds {arguments.rounds} --seconds {arguments.seconds:g}"):
        failures += overload.run(arguments.rounds, arguments.seconds, arguments.seed)

print(f"\n{len(failures)} failures with seed {arguments.seed}")
for failure, count in Counter(failures).most_common(_FAILURES_SHOWN):
    print(f"\n{count} x {failure}")
sys.exit(bool(failures))
