"""A machine's devices as text. The server's command and the SDK's print the same."""

from collections.abc import Sequence

from tensorpier.protocol.documents import CpuCache, CpuDetails, DeviceInUse, Inventory


def device_listing(inventory: Inventory, in_use: Sequence[DeviceInUse] = ()) -> str:
    present = [
        [device["name"], _size(device["memory_bytes"]), device["torch_device"] or "-", device["model"]]
        for device in inventory["devices"]
    ]
    tables: list[Sequence[Sequence[str]]] = [
        [["in use", "state", "threads", "budget", "used", "busy", "restarts"], *map(_use_row, in_use)],
        [["device", "memory", "in torch", "model"], *present],
        [["absent", "why"], *([absent["type"], absent["reason"]] for absent in inventory["absent"])],
        _cpu_rows(inventory["cpu"]),
        [["op", "kernel on the CPU"], *sorted(inventory["cpu"]["kernels"].items())],
    ]
    return "\n\n".join(_aligned(rows) for rows in tables if len(rows) > 1)


def _use_row(device: DeviceInUse) -> list[str]:
    used, seconds = device["memory_used"], device["device_seconds"]
    return [
        device["name"] + (" (host)" if device["host"] else ""),
        "ready" if device["ready"] else "not ready",
        str(device["threads"]),
        _size(device["memory_budget"]),
        "-" if used is None else _size(used),
        "-" if seconds is None else f"{seconds:.2f} s",
        str(device["worker_restarts"]),
    ]


def _cpu_rows(cpu: CpuDetails) -> list[list[str]]:
    assumed = " (assumed)" if cpu["caches_assumed"] else ""
    blocking = cpu["blocking"]
    sizes = [blocking["l1"], blocking["l2"], blocking["l3"], blocking["l4"]]
    return [
        ["CPU threads", str(cpu["threads"])],
        ["instruction sets", " ".join(cpu["instruction_sets"])],
        ["SIMD width", f"{cpu['simd_width']} float32 lanes"],
        *([f"L{cache['level']} cache", _cache_text(cache) + assumed] for cache in cpu["caches"]),
        ["blocking", ", ".join(f"L{level} {_size(size)}" for level, size in enumerate(sizes, 1) if size)],
    ]


def _cache_text(cache: CpuCache) -> str:
    sharing = "private" if cache["threads"] == 1 else f"shared by {cache['threads']} threads"
    inclusion = "inclusive" if cache["inclusive"] else "not inclusive"
    return f"{_size(cache['size'])}, {cache['associativity']}-way, {sharing}, {inclusion}"


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{round(count / 1024**power, 2):g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
