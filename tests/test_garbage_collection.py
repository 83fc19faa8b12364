"""The collector's settings are the whole process's, so they are tried in another."""

import subprocess
import sys

BUSY_WITH_AN_OLD_CYCLE = """
import asyncio, gc, weakref
from tensorpier_server.common import garbage_collection

class Cycle:
    def __init__(self):
        self.itself = self

async def main():
    garbage_collection._IDLE_SECONDS, garbage_collection._LONGEST_GAP_SECONDS = 0.01, 0.05
    garbage_collection._IDLE_PART = -1  # never idle
    garbage_collection.tune_collector()
    cycle = Cycle()
    gc.collect()
    watched = weakref.ref(cycle)
    del cycle
    async with asyncio.timeout(60):
        while watched() is not None:
            await asyncio.sleep(0.01)

asyncio.run(main())
"""


def test_a_process_that_is_never_idle_and_allocates_little_frees_its_cycles():
    assert subprocess.run([sys.executable, "-c", BUSY_WITH_AN_OLD_CYCLE]).returncode == 0
