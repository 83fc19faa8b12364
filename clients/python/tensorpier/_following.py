"""Carries out calls and plans on a transport, by blocking or by awaiting."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Any

from tensorpier._calls import AsyncTransport, Call, Result, Transport
from tensorpier._correlation import call_headers, with_request_id
from tensorpier._plans import Pause, Plan, Readable, Send, Step
from tensorpier._retries import Attempts
from tensorpier.protocol.errors import OdlaError


def send(transport: Transport, call: Call[Result], attempts: Attempts) -> Result:
    while True:
        timeout, headers = attempts.time_left(), call_headers(call.is_one_request)
        try:
            return call.read(transport.send(call.request, headers, timeout, attempts.stop))
        except OdlaError as error:
            time.sleep(attempts.pause_after(with_request_id(error, headers)))


async def send_async(transport: AsyncTransport, call: Call[Result], attempts: Attempts) -> Result:
    while True:
        timeout, headers = attempts.time_left(), call_headers(call.is_one_request)
        try:
            return call.read(await transport.send(call.request, headers, timeout))
        except OdlaError as error:
            await asyncio.sleep(attempts.pause_after(with_request_id(error, headers)))


def follow(transport: Transport, plan: Plan[Result]) -> Result:
    returned: Result
    try:
        step = next(plan)
        while True:
            try:
                result = _take(transport, step)
            except BaseException as failure:
                step = plan.throw(failure)
            else:
                step = plan.send(result)
    except StopIteration as finished:
        returned = finished.value
    return returned


async def follow_async(transport: AsyncTransport, plan: Plan[Result]) -> Result:
    returned: Result
    try:
        step = next(plan)
        while True:
            try:
                result = await _take_async(transport, step)
            except BaseException as failure:
                step = plan.throw(failure)
            else:
                step = plan.send(result)
    except StopIteration as finished:
        returned = finished.value
    return returned


def _take(transport: Transport, step: Step) -> Any:
    if isinstance(step, Send):
        return send(transport, *step)
    return step.block() if isinstance(step, Pause | Readable) else step()


def _take_async(transport: AsyncTransport, step: Step) -> Awaitable[Any]:
    if isinstance(step, Send):
        return send_async(transport, *step)
    return step.wait() if isinstance(step, Pause | Readable) else asyncio.to_thread(step)
