"""The usage keeper, for `reloading`."""

from tensorpier_server.telemetry.usage import UsageKeeper

__all__ = ["UsageKeeper"]
