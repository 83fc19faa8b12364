"""The list of devices, for either front end."""

import asyncio
from functools import cache

from tensorpier.protocol.documents import Inventory, ServerDevices
from tensorpier_server.api.inventory import take_inventory
from tensorpier_server.engine.core import Core
from tensorpier_server.tenants.tenant import Tenant


@cache
def _inventory() -> asyncio.Task[Inventory]:
    return asyncio.create_task(asyncio.to_thread(take_inventory))


async def list_devices(core: Core, asker: Tenant) -> ServerDevices:
    # Shielded, as a caller who gives up must not cancel it for the rest.
    inventory = await asyncio.shield(_inventory())
    in_use = core.devices_in_use()
    if not asker.policy.admin:  # these tell what other tenants do
        in_use = [{**device, "memory_used": None, "device_seconds": None} for device in in_use]
    return {**inventory, "in_use": in_use}
