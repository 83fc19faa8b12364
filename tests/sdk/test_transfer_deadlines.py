"""A deadline that passes while chunks are being written."""

import asyncio

import numpy as np

import tensorpier
from tensorpier import OdlaStatus


def test_it_is_a_timeout_and_never_a_cancellation(server):
    large = {"x": np.ones(2**22, np.float32)}

    async def outcomes():
        async with tensorpier.AsyncClient(f"grpc://{server.address('grpc')}", shared_memory=False, retries=0) as pier:
            await pier.status()
            calls = [pier.infer("identity_fp32", large, timeout=each) for each in np.linspace(0.001, 0.02, 40)]
            return [(await asyncio.gather(call, return_exceptions=True))[0] for call in calls]

    failures = [each for each in asyncio.run(outcomes()) if isinstance(each, BaseException)]
    assert {getattr(failure, "status", failure) for failure in failures} == {OdlaStatus.TIMEOUT}
