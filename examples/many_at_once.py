"""Many calls at once with asyncio. The server merges those that wait together. Start it with `make serve`.

python examples/many_at_once.py [URL]
"""

import asyncio
import sys
from collections import Counter

import numpy as np

import tensorpier


async def main():
    greys = [np.full((1, 3), level, np.float32) for level in range(256)]
    async with tensorpier.AsyncClient(*sys.argv[1:]) as pier:
        answers = await asyncio.gather(*(pier.infer("colours", {"rgb": grey}) for grey in greys))
    print(dict(Counter(answer["name"][0].decode() for answer in answers)))


asyncio.run(main())
