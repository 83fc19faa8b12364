"""The `tensorpier-server` command."""

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import uvloop

from tensorpier.protocol import __version__
from tensorpier.protocol.errors import OdlaError
from tensorpier_server.common import logs
from tensorpier_server.settings import Settings, SettingsError, load_settings, replaced_collections
from tensorpier_server.triton_flags import FlagError, translate

_TRITONS_FLAGS = {"models": ("--model-repository", "--model-store")}
_REPEATABLE = ("models", "model", "user_op", "device", "load_model", "allowed_origins")

log = logging.getLogger(__name__)


class _StoreLast(argparse.Action):
    """Takes a flag's last value, as scripts that add to a command expect, but not in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, flags: argparse.Namespace, value: Any, flag: Any = None
    ) -> None:
        if getattr(flags, self.dest, value) != value:
            if self.dest in ("config", "tenants"):  # a whole set of keys and rights would be lost
                parser.error(f"{flag} is given twice; put it all in one")
            log.warning("%s is given twice, and only the last one counts", flag)
        setattr(flags, self.dest, value)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tensorpier-server",
        description="Share one device among many clients, over gRPC and REST.",
        epilog="Every flag is also a variable (TENSORPIER_HTTP_PORT) and a key of the config file (http_port). "
        "Triton's flags are accepted too.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command",
        nargs="?",
        metavar=f"{{{','.join(_COMMANDS)}}}",
        default="serve",
        help="devices lists this machine's devices; compile fills the kernel cache (default: serve)",
    )
    parser.add_argument("--json", action="store_true", help="make the devices command print JSON")
    for name, field in Settings.model_fields.items():
        action: Any = argparse.BooleanOptionalAction if field.annotation in (bool, bool | None) else _StoreLast
        default = f" (default: {field.default})" if field.default else ""
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag,
            *_TRITONS_FLAGS.get(name, ()),
            action="append" if name in _REPEATABLE else action,
            help=f"{field.description}{default}".replace("%", "%%"),
        )
    return parser


def parse_command_line(words: Sequence[str]) -> tuple[str, dict[str, Any], list[str]]:
    """The command, its flags, and what to log about those that are Triton's. A wrong one ends the process."""
    parser = make_parser()
    try:
        words, notes = translate(words)
    except FlagError as failure:
        parser.exit(2, f"{parser.prog}: {failure}\n")
    known, unknown = parser.parse_known_args(words)
    if unknown:  # without their values, which may be keys
        parser.error(f"unrecognized arguments: {unknown[0].partition('=')[0]}")
    flags = vars(known)
    if (command := flags.pop("command")) not in _COMMANDS:
        parser.error(f"the only arguments that follow no flag are the commands: {', '.join(_COMMANDS)}")
    if "json" in flags and command != "devices":
        parser.error("--json belongs to the devices command")
    return command, flags, notes


def _start_the_log(flags: dict[str, Any], notes: list[str]) -> None:
    # Before the settings are read, so that a fault in them is logged in that format too.
    if flags.get("log_format", os.environ.get("TENSORPIER_LOG_FORMAT", "")).lower() == "json":
        logs.switch_to_json()
    settings = load_settings(flags)
    if settings.log_format == "json":
        logs.switch_to_json()
    for note in notes:
        log.warning("%s", note)
    if "repository_poll_secs" in flags and settings.model_control_mode != "poll":
        log.warning("--repository-poll-secs is ignored, as --model-control-mode is not poll")
    for name in replaced_collections(flags):
        log.warning("%s is set in several places, and only one counts: the flag, else the variable", name)


def _serve(flags: dict[str, Any]) -> None:
    from tensorpier_server.app import serve

    uvloop.run(serve(flags))


def _compile(flags: dict[str, Any]) -> None:
    from tqdm import tqdm

    from tensorpier_server.ops.kernels.cache import KernelCache, default_folder
    from tensorpier_server.ops.precompile import compile_all, compile_all_levels

    # An image is built without the keys that its host will need.
    settings = load_settings(flags, {"host": "localhost"})
    cache = KernelCache(settings.kernel_cache or default_folder())
    names = compile_all_levels(cache) if settings.portable_kernels else compile_all(cache)
    try:
        count = sum(1 for _ in tqdm(names, "compiling", unit=" kernels", leave=False, disable=None))
    except OSError as failure:
        raise SettingsError(f"kernel_cache: {failure}") from None
    print(f"compiled {count} kernels; {cache.folder} now holds them all", flush=True)


def _devices(flags: dict[str, Any]) -> None:
    from tensorpier.protocol.device_listing import device_listing
    from tensorpier_server.api.inventory import take_inventory

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for a reader that stops early, such as head
    inventory = take_inventory()
    print(json.dumps(inventory, indent=2) if flags.get("json") else device_listing(inventory), flush=True)


_COMMANDS = {"serve": _serve, "devices": _devices, "compile": _compile}


def main() -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    logs.configure_logging()
    command, flags, notes = parse_command_line(sys.argv[1:])
    exit_code = 0
    try:
        if command == "serve":
            _start_the_log(flags, notes)
        _COMMANDS[command](flags)
    except* (SettingsError, OdlaError) as failures:
        if logs.is_json():
            log.critical("%s", failures.exceptions[0])
        else:
            print(f"tensorpier-server: {failures.exceptions[0]}", file=sys.stderr)
        exit_code = 1
    except* Exception:
        log.critical("an unexpected failure", exc_info=True)
        exit_code = 1
    logs.flush()
    # A normal exit would wait for a download that is still running on its thread.
    os._exit(exit_code)
