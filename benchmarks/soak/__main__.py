import argparse
import resource
import signal
import sys
from collections import Counter

from benchmarks.soak import mix, overload

_FAILURES_SHOWN = 20

parser = argparse.ArgumentParser("python -m benchmarks.soak")
parser.add_argument("--only", choices=["mix", "overload"], help="one of the two parts")
parser.add_argument("--minutes", type=float, default=15, help="the length of the mix")
parser.add_argument("--seed", type=int, default=0, help="of the tenants' choices; timing still varies")
parser.add_argument("--rounds", type=int, default=3, help="how often each overload is offered")
parser.add_argument("--seconds", type=float, default=4, help="for how long")
arguments = parser.parse_args()

signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
failures = []
if arguments.only != "overload":
    failures += mix.run(60 * arguments.minutes, arguments.seed)
if arguments.only != "mix":
    failures += overload.run(arguments.rounds, arguments.seconds, arguments.seed)

print(f"\n{len(failures)} failures with seed {arguments.seed}")
for failure, count in Counter(failures).most_common(_FAILURES_SHOWN):
    print(f"\n{count} x {failure}")
sys.exit(bool(failures))
