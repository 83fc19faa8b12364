"""Which of the operator's models load at the start, and what happens when their repositories change later."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Container
from pathlib import Path

from tensorpier.protocol.errors import OdlaError, quoted
from tensorpier_server.registry.entry import ModelEntry
from tensorpier_server.registry.file_changes import Stamps, stamps_under
from tensorpier_server.registry.repository import Repository
from tensorpier_server.registry.sources import Sources
from tensorpier_server.settings import Settings, SettingsError

# KServe starts a modelcar beside the server, and links the folder to it once it runs. It may have an image to pull
# first, and sets MODEL_INIT_MODE to say that it is coming.
_ARRIVAL_SECONDS = 10.0
_ANNOUNCED_ARRIVAL_SECONDS = 600.0
_LOOK_SECONDS = 0.1
_RETRY_SECONDS = 1.0
_SETTLE_SECONDS = 0.5

log = logging.getLogger(__name__)


class ModelControl:
    """Carries out `model_control_mode`, and loads the models of a repository that was out of reach at the start."""

    def __init__(self, repository: Repository, settings: Settings) -> None:
        self._repository = repository
        self._settings = settings
        self._polls = settings.model_control_mode == "poll"
        self._explicit = settings.model_control_mode == "explicit" and "*" not in settings.load_model
        self._stamps: dict[str, Stamps] = {}  # by model, from before its latest load
        self._known: set[str] = set()
        self._gone: set[str] = set()  # the models that the latest reload found missing
        self._complete = not repository.sources.unreachable()  # every repository has been listed
        self._started, self._reconfiguring = asyncio.Event(), asyncio.Lock()

    async def start(self) -> None:
        """Returns once the models have loaded or failed to. Raises if the settings allow no such failure."""
        await self._wait_for_folders()
        await self._list()
        unreachable = self._repository.sources.unreachable()
        if unreachable and self._settings.exit_on_error:
            raise SettingsError(f"{unreachable[0]}, and exit_on_error is set")
        if not unreachable:
            if not self._complete:
                await asyncio.to_thread(self._repository.sources.require_tables_to_have_models)
            if absent := set(self._settings.load_model) - {"*"} - self._repository.entries.keys():
                raise SettingsError(f"load_model: there is no model {quoted(min(absent))}")
        self._known, self._complete = set(self._repository.entries), not unreachable
        if self._polls:
            self._stamps = await self._look()
        await self._repository.load_all()
        self._require_loaded()
        self._started.set()

    async def reconfigure(self, sources: Sources) -> None:
        """Loads the models that these sources add or change, files included, and unloads those that they lack.

        It returns when all that is done. A model that fails to load is logged, and its old versions serve on.
        """
        repository = self._repository
        async with self._reconfiguring:
            await self._started.wait()
            before, known = repository.sources, list(repository.entries)
            differing = await asyncio.to_thread(set, (name for name in known if sources.differs_for(name, before)))
            outdated = differing | await asyncio.to_thread(set, filter(repository.has_new_files, known))
            only = await asyncio.to_thread(self._loaded_unasked, sources)
            repository.sources, repository.only = sources, only
            await repository.discover()
            present = set(await asyncio.to_thread(sources.known_names))
            # While a repository is out of reach, a model that is missing may be one of its own.
            self._gone = (differing if sources.unreachable() else repository.entries.keys()) - present
            if self._polls:
                self._stamps |= await self._look(outdated | (present - self._stamps.keys()))
            changes = [self._change_for(entry, name in outdated) for name, entry in repository.entries.items()]
            done = asyncio.gather(*filter(None, changes), return_exceptions=True)
        await done
        await repository.discover()

    def _change_for(self, entry: ModelEntry, is_outdated: bool) -> Awaitable[None] | None:
        repository = self._repository

        def is_wanted() -> bool:
            return entry.name not in self._gone and not repository.choice(entry).unloaded

        return repository.refresh(entry, is_outdated) if is_wanted() else repository.withdraw(entry, is_wanted)

    async def follow(self) -> None:
        while self._polls or not self._complete:
            await asyncio.sleep(self._settings.repository_poll_secs if self._complete else _RETRY_SECONDS)
            try:
                await self._list()
            except OSError as failure:
                log.error("the models cannot be listed: %s", failure)
                continue
            reachable = not self._repository.sources.unreachable()
            self._complete |= reachable
            entries = self._repository.entries
            changed = await self._changed() if self._polls else entries.keys() - self._known
            self._known |= changed
            # Each load logs its own failure.
            changes = [self._apply(entries[name], reachable) for name in changed if name in entries]
            await asyncio.gather(*changes, return_exceptions=True)

    async def _wait_for_folders(self) -> None:
        settings, announced = self._settings, os.environ.get("MODEL_INIT_MODE") == "async"
        folders = [folder for folder in settings.models if isinstance(folder, Path)]
        # Without these, a named model that is missing fails now, and loads once its files are there.
        needed = announced or settings.require_named_models or settings.exit_on_error
        awaited = folders + (self._repository.sources.named_paths() if needed else [])
        seconds = _ANNOUNCED_ARRIVAL_SECONDS if announced else _ARRIVAL_SECONDS
        give_up_at = time.monotonic() + seconds
        for path in awaited:
            if not os.path.exists(path):  # noqa: ASYNC240, PTH110 (it never raises)
                log.warning("%s does not exist; waiting up to %g s for it", path, seconds)
                while not os.path.exists(path) and time.monotonic() < give_up_at:  # noqa: ASYNC110, ASYNC240, PTH110
                    await asyncio.sleep(_LOOK_SECONDS)
        if absent := [folder for folder in folders if not os.path.lexists(folder)]:  # noqa: ASYNC240
            raise SettingsError(f"models: there is no folder {absent[0]}")

    async def _list(self) -> None:
        if self._polls or not self._complete:
            await self._repository.discover()
        sources = self._repository.sources
        only = await asyncio.to_thread(self._loaded_unasked, sources)
        if sources is self._repository.sources:  # or a reload has come meanwhile
            self._repository.only = only

    def _loaded_unasked(self, sources: Sources) -> set[str] | None:
        """None for all models. An ensemble brings those that it calls. This blocks."""
        if not self._explicit:
            return None
        names = {*self._settings.load_model, *sources.named}
        waiting = list(names)
        while waiting:
            with contextlib.suppress(Exception):  # its load will say what is wrong
                if (config := sources.locate(waiting.pop(), refresh=False).config.message) is not None:
                    steps = {step.model_name for step in config.ensemble_scheduling.step} - names
                    names |= steps
                    waiting += steps
        return names

    def _require_loaded(self) -> None:
        """An admin's choice never stops the start, as only a running server can take it back."""
        settings, repository = self._settings, self._repository
        failed = [name for name, entry in sorted(repository.entries.items()) if entry.failures]
        if settings.require_named_models and (named := [name for name in settings.model if name in failed]):
            raise SettingsError(f"{', '.join(named)} would not load, and require_named_models is set")
        if settings.exit_on_error and (own := [name for name in failed if name not in repository.choices]):
            raise SettingsError(f"{', '.join(own)} would not load, and exit_on_error is set")

    async def _changed(self) -> set[str]:
        """The models whose files differ from those that were loaded, and have come to rest."""
        seen = await self._look()
        self._stamps = {name: stamps for name, stamps in self._stamps.items() if name in self._repository.entries}
        if not (changed := {name for name, stamps in seen.items() if stamps != self._stamps.get(name)}):
            return changed
        await asyncio.sleep(_SETTLE_SECONDS)
        again = await self._look()
        settled = {name: seen[name] for name in changed if again.get(name) == seen[name]}
        self._stamps |= settled
        return set(settled)

    async def _look(self, among: Container[str] | None = None) -> dict[str, Stamps]:
        """Leaves out a model that an admin has unloaded, or whose repository is out of reach."""

        def look(names: list[str]) -> dict[str, Stamps]:
            seen, in_doubt = {}, bool(self._repository.sources.unreachable())
            for name in names:
                with contextlib.suppress(OdlaError, OSError):
                    self._repository.sources.fetch(name, refresh=True)
                    if (paths := self._repository.sources.paths(name)) or not in_doubt:
                        seen[name] = stamps_under(paths)
            return seen

        repository = self._repository
        names = [name for name, entry in repository.entries.items() if not repository.choice(entry).unloaded]
        return await asyncio.to_thread(look, [name for name in names if among is None or name in among])

    async def _apply(self, entry: ModelEntry, reachable: bool) -> None:
        if (choice := self._repository.choice(entry)).unloaded:
            return
        if not self._polls or self._stamps[entry.name] or entry.name in self._repository.sources.named:
            await self._repository.load(entry, choice.config)
        elif reachable and entry.serving:
            await self._repository.withdraw(entry)
