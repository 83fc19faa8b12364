"""Turn the `device` setting into the devices that the workers will drive."""

import itertools
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorpier.protocol.errors import Cause, OdlaError, quoted
from tensorpier_server.devices.device_types import ACCELERATORS
from tensorpier_server.devices.quota import usable_cores
from tensorpier_server.devices.survey import Card, Finding, quick_survey, survey, why_no_torch
from tensorpier_server.spec.device import Device

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_AUTO, _CPU, TORCH_CPU = "auto", "cpu", "torch-cpu"
_WORDS = (
    *(_CPU, TORCH_CPU),
    *(kind.name for kind in ACCELERATORS),
    *dict.fromkeys(kind.torch_type for kind in ACCELERATORS),
)
_NAME = re.compile(rf"{_AUTO}|(?P<word>{'|'.join(_WORDS)})(:(?P<ordinal>[0-9]{{1,9}}))?")
_RUNS_IN_MEMORY = 4

log = logging.getLogger(__name__)


class _Asked(NamedTuple):
    """A parsed device name, as in nvidia:1."""

    word: str
    ordinal: int | None = None

    def __str__(self) -> str:
        return self.word if self.ordinal is None else f"{self.word}:{self.ordinal}"


def select_devices(names: Sequence[str], threads: int | None, run_memory: int | None) -> list[Device]:
    """The devices for the `device` setting, in its order.

    It can take seconds, and fails with the reason if one is absent.
    """
    asked = [_parse(name) for name in names or [_AUTO]]
    if _Asked(_AUTO) in asked:
        if len(asked) > 1:
            raise Cause.BAD_REQUEST.error(f"device '{_AUTO}' cannot stand beside others; name each device")
        asked = [_choose()]
    on_host = [one for one in asked if one.word in (_CPU, TORCH_CPU)]
    if any(one.word == TORCH_CPU for one in on_host) and (reason := why_no_torch()):
        raise _absent(_Asked(TORCH_CPU), reason)
    parts = iter(_parts_of_host(on_host, threads, run_memory))
    # Beside an accelerator, the host's threads only feed it.
    feeding = threads or max(1, usable_cores() // len(asked))
    devices = [next(parts) if one in on_host else _accelerator(_card(one), feeding, run_memory) for one in asked]
    for earlier, later in itertools.combinations(devices, 2):
        if earlier.name == later.name:
            raise Cause.BAD_REQUEST.error(f"device '{later.name}' is given twice; an accelerator has one worker")
    return devices


def is_auto(names: Sequence[str]) -> bool:
    """Whether the `device` setting leaves the choice to the server."""
    return all(_parse(name).word == _AUTO for name in names)


def host_device(threads: int | None, run_memory: int | None) -> Device:
    """The whole CPU as a device, without torch."""
    return _parts_of_host([_Asked(_CPU)], threads, run_memory)[0]


def host_memory() -> int:
    """The machine's memory, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def _parse(name: str) -> _Asked:
    match = _NAME.fullmatch(name.strip().lower().replace("_", "-"))
    if match is None:
        raise Cause.UNSUPPORTED_DEVICE.error(
            f"device {quoted(name)} is not supported; give {_AUTO}, or one of these with an optional index "
            f"(as in nvidia:1): {', '.join(_WORDS)}"
        )
    return _Asked(match["word"] or _AUTO, int(match["ordinal"]) if match["ordinal"] else None)


def _absent(asked: _Asked, reason: str) -> OdlaError:
    return Cause.UNSUPPORTED_DEVICE.error(f"device '{asked}' is not available: {reason}")


def _choose() -> _Asked:
    findings = quick_survey()
    cards = [card for finding in findings for card in finding.cards]
    # Once `cuda` has an owner, its other vendors are not at fault.
    owned = {card.kind.torch_type for card in cards}
    suspects = [
        found for found in findings if found.suspect and (found.kind.plugin or found.kind.torch_type not in owned)
    ]
    for reason, names in _by_reason(suspects).items():
        log.warning("device auto passes over %s: %s", names, reason)
    if cards:
        card = cards[0]
        log.info("device auto is %s (%s), the first accelerator here", card.name, card.model)
        return _Asked(card.kind.name, card.ordinal)
    log.info("device auto is cpu, as no accelerator is usable: %s; see `tensorpier-server devices`", findings[0].reason)
    return _Asked(_CPU)


def _by_reason(findings: Sequence[Finding]) -> dict[str, str]:
    return {
        finding.reason: ", ".join(other.kind.name for other in findings if other.reason == finding.reason)
        for finding in findings
    }


def _card(asked: _Asked) -> Card:
    findings = survey([kind for kind in ACCELERATORS if asked.word in (kind.name, kind.torch_type)])
    cards = [card for finding in findings for card in finding.cards]
    if not cards:
        suspects = [finding for finding in findings if finding.suspect]
        raise _absent(asked, "; ".join(_by_reason(suspects or findings[:1])))
    ordinal = min(card.ordinal for card in cards) if asked.ordinal is None else asked.ordinal
    match [card for card in cards if card.ordinal == ordinal]:
        case [card]:
            return card
        case []:
            raise _absent(asked, f"this machine has only {', '.join(card.name for card in cards)}")
        case several:
            either = " or ".join(card.name for card in several)
            raise Cause.BAD_REQUEST.error(f"device '{asked}' is ambiguous on this machine; give {either}")


def _accelerator(card: Card, threads: int, run_memory: int | None) -> Device:
    for_a_run = run_memory or card.memory // _RUNS_IN_MEMORY
    return Device(card.name, card.kind.name, threads, card.memory, for_a_run, card.torch_device, card.kind.plugin)


def _parts_of_host(asked: Sequence[_Asked], threads: int | None, run_memory: int | None) -> list[Device]:
    """The CPU devices, which split the host's cores and memory evenly."""
    cores, parts = usable_cores(), []
    for position, part in enumerate(_distinct(asked)):
        own_cores = max(1, len(range(position, cores, len(asked))))
        memory = host_memory() // len(asked)
        for_a_run = run_memory or memory // _RUNS_IN_MEMORY
        torch_device = _CPU if part.word == TORCH_CPU else None
        parts.append(Device(str(part), _CPU, threads or own_cores, memory, for_a_run, torch_device))
    return parts


def _distinct(asked: Sequence[_Asked]) -> list[_Asked]:
    """Numbers repeated names: each one without an index of its own gets the lowest that is free."""
    named: list[_Asked] = []
    for one in asked:
        if sum(other.word == one.word for other in asked) > 1 and (one.ordinal is None or one in named):
            numbered = (_Asked(one.word, ordinal) for ordinal in itertools.count())
            one = next(free for free in numbered if free not in asked and free not in named)
        named.append(one)
    return named
