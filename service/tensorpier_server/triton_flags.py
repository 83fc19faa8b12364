"""Triton's command line. Each of its flags becomes one of ours, is named in the log as ignored, or is refused."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_BOOLEANS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_RENAMED = {"exit-timeout-secs": "drain-seconds", "http-max-input-size": "max-request"}
# Settings of ours with Triton's names. Triton gives them a value, which argparse's switches do not take.
_SWITCHES = ("exit-on-error", "strict-readiness")
_LOG_LEVELS = ("log-info", "log-warning", "log-error")
_ADDRESSES = ("http-address", "grpc-address")
_TLS_FILES = {"grpc-server-cert": "tls-cert", "grpc-server-key": "tls-key", "grpc-root-cert": "tls-client-ca"}

_USE_TENANTS = "give tenants keys instead, and `admin` to those that may load and unload models (docs/tenants.md)"
_BOTH_PORTS = "both ports are always served, under the same keys; leave the flag out, and publish only the other port"
_REFUSED = {
    "http-restricted-api": _USE_TENANTS,
    "grpc-restricted-protocol": _USE_TENANTS,
    "model-config-name": "only config.pbtxt is read; copy configs/NAME.pbtxt over it",
    **dict.fromkeys(
        ["http-header-forward-pattern", "grpc-header-forward-pattern"],
        "headers do not reach models; send the values as the request's parameters",
    ),
}
# The one value that each can have here, and what to do instead of the other.
_FIXED = {
    "allow-http": (True, _BOTH_PORTS),
    "allow-grpc": (True, _BOTH_PORTS),
    "allow-sagemaker": (False, "SageMaker's routes are not served; call /v2"),
    "allow-vertex-ai": (False, "Vertex AI's routes are not served; call /v2"),
    "model-namespacing": (False, "all repositories share one set of names; rename the models that clash"),
    **dict.fromkeys(
        ["reuse-http-port", "reuse-grpc-port"],
        (False, "servers cannot share a port; use --frontends for more processes, or --device for more devices"),
    ),
}
# By what to know instead, if anything.
_IGNORED = {
    "/metrics is on the HTTP port": "allow-metrics allow-gpu-metrics allow-cpu-metrics metrics-port metrics-address "
    "metrics-interval-ms metrics-config",
    "a config is always completed from its model": "strict-model-config disable-auto-complete-config",
    "see --access-log; the log goes to standard error": "log-verbose log-file",
    "see --device-memory": "pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size "
    "model-load-gpu-limit",
    "see --frontends and --threads": "http-thread-count grpc-infer-thread-count model-load-thread-count "
    "buffer-manager-thread-count host-policy",
    "tenants share by their weights": "rate-limit rate-limit-resource",
    "responses are not cached": "cache-config cache-directory response-cache-byte-size",
    "requests are not traced": "trace-config trace-file trace-level trace-rate trace-count trace-log-frequency",
    "nothing here needs them": "id backend-config backend-directory repoagent-directory model-load-retry-count "
    "enable-peer-access min-supported-compute-capability grpc-infer-allocation-pool-size grpc-max-response-pool-size "
    "grpc-infer-response-compression-level grpc-keepalive-time grpc-keepalive-timeout "
    "grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data grpc-http2-max-ping-strikes "
    "grpc-http2-min-recv-ping-interval-without-data grpc-max-connection-age grpc-max-connection-age-grace "
    "sagemaker-port sagemaker-safe-port-range sagemaker-thread-count vertex-ai-port vertex-ai-thread-count "
    "vertex-ai-default-model",
}
_HINTS = {name: hint for hint, names in _IGNORED.items() for name in names.split()}
_BOOLEAN_FLAGS = {
    *(*_SWITCHES, *_LOG_LEVELS, *_FIXED, "grpc-use-ssl", "grpc-use-ssl-mutual", "strict-model-config"),
    *("allow-metrics", "allow-gpu-metrics", "allow-cpu-metrics", "enable-peer-access"),
    *("disable-auto-complete-config", "grpc-keepalive-permit-without-calls", "log-verbose"),
}
_ALL = {*_BOOLEAN_FLAGS, *_RENAMED, *_ADDRESSES, *_TLS_FILES, *_REFUSED, *_HINTS, "log-format"}


class FlagError(Exception):
    """A flag of Triton's cannot be honoured. The text never has its value, which may be a secret."""


class Translated(NamedTuple):
    """A command line in our own flags, and the lines to log about what differs from Triton."""

    words: list[str]
    notes: list[str]


def translate(words: Sequence[str]) -> Translated:
    """KServe's runtimes pass the program's name as the first argument, so that is dropped too."""
    if words and words[0].rpartition("/")[2] == "tritonserver":
        words = words[1:]
    ours: list[str] = []
    given: dict[str, str] = {}
    for name, value in _split(words):
        if name is None or (name == "log-format" and value.lower() not in ("default", "iso8601")):
            ours.append(value if name is None else f"--{name}={value}")
        else:
            given[name] = value
    _refuse(given)
    if given.get("exit-timeout-secs") == "0":
        given["exit-timeout-secs"] = "0.001"  # a drain takes some time
    ours += [f"--{new}={given[name]}" for name, new in _RENAMED.items() if name in given]
    ours += [f"--{'' if _is_on(given, name) else 'no-'}{name}" for name in _SWITCHES if name in given]
    hints = {name: _HINTS[name] for name in given if name in _HINTS}
    notes: list[str] = []
    ours += [*_host(given, ours, notes), *_tls(given, hints, notes), *_logging(given, hints)]
    if hints:
        groups = {hint: ", ".join(f"--{name}" for name in hints if hints[name] == hint) for hint in hints.values()}
        listed = "; ".join(f"{names} ({hint})" for hint, names in groups.items())
        notes.append(f"these flags of Triton's are ignored: {listed}")
    return Translated(ours, notes)


def _split(words: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Each of Triton's flags with its value, and any other word with None."""
    rest = list(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        following = rest[0] if rest and not rest[0].startswith("--") else None
        if not word.startswith("--") or name not in _ALL:
            yield None, word
        elif equals:
            yield name, value
        elif name in _BOOLEAN_FLAGS:
            has_value = following is not None and (following.lower() in _BOOLEANS or following.isdecimal())
            yield name, rest.pop(0) if has_value else "true"
        elif following is None:
            raise FlagError(f"--{name} needs a value")
        else:
            yield name, rest.pop(0)


def _is_on(given: dict[str, str], name: str, default: bool = False) -> bool:
    if name in given and given[name].lower() not in _BOOLEANS:
        raise FlagError(f"--{name} takes true, false, 1 or 0")
    return _BOOLEANS[given[name].lower()] if name in given else default


def _refuse(given: dict[str, str]) -> None:
    for name in given:
        if name in _REFUSED:
            raise FlagError(f"--{name} is not offered: {_REFUSED[name]}")
        if name in _FIXED and (value := _is_on(given, name)) != _FIXED[name][0]:
            raise FlagError(f"--{name}={str(value).lower()} is not offered: {_FIXED[name][1]}")


def _host(given: dict[str, str], ours: list[str], notes: list[str]) -> list[str]:
    if not (addresses := {given[name] for name in _ADDRESSES if name in given}):
        return []
    if len(addresses) > 1 or any(word.partition("=")[0] == "--host" for word in ours):
        raise FlagError("both ports have one address; give --http-address and --grpc-address the same, or only --host")
    if not all(name in given for name in _ADDRESSES):
        notes.append("--http-address and --grpc-address each set the address of both ports")
    return [f"--host={addresses.pop()}"]


def _tls(given: dict[str, str], hints: dict[str, str], notes: list[str]) -> list[str]:
    mutual = _is_on(given, "grpc-use-ssl-mutual")
    needed = list(_TLS_FILES)[: 3 if mutual else 2 if _is_on(given, "grpc-use-ssl") else 0]
    if missing := [name for name in needed if not given.get(name)]:
        raise FlagError(f"--grpc-use-ssl{'-mutual' * mutual} needs --{missing[0]}")
    for name in _TLS_FILES:
        if name in given and name not in needed:
            hints[name] = f"--grpc-use-ssl{'-mutual' * bool(needed)} is off"
    if needed:
        notes.append("--grpc-use-ssl puts the HTTP port on TLS too")
    return [f"--{_TLS_FILES[name]}={given[name]}" for name in needed]


def _logging(given: dict[str, str], hints: dict[str, str]) -> list[str]:
    """Triton switches each level apart, where we have a threshold: the lowest level that is on."""
    shown = [name for name in _LOG_LEVELS if _is_on(given, name, default=True)]
    lowest = shown[0] if shown else _LOG_LEVELS[-1]
    for name in _LOG_LEVELS[_LOG_LEVELS.index(lowest) :]:
        if name not in shown:
            hints[name] = "see --log-level"
    if "log-format" in given:
        hints["log-format"] = "the log is text with ISO 8601 dates, or json"
    return [f"--log-level={lowest.removeprefix('log-')}"] if given.keys() & {*_LOG_LEVELS} else []
