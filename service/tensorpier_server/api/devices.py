"""The list of devices, for either protocol."""

import asyncio
from functools import cache

from tensorpier.protocol.documents import Inventory, ServerDevices
from tensorpier_server.api.inventory import take_inventory
from tensorpier_server.engine.admin import Admin
from tensorpier_server.tenants.tenant import Tenant


@cache
def _inventory() -> asyncio.Task[Inventory]:
    return asyncio.create_task(asyncio.to_thread(take_inventory))


async def list_devices(admin: Admin, tenant: Tenant) -> ServerDevices:
    # Shielded, as a caller who gives up must not cancel it for the rest.
    inventory = await asyncio.shield(_inventory())
    return {**inventory, "in_use": await admin.devices_in_use(tenant)}
