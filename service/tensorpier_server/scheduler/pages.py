"""The page tables of one decoder on one device, with each tenant's prefix cache."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tensorpier.protocol.tensors import Array
from tensorpier_server.spec.text import PAGE_TOKENS, Sampling
from tensorpier_server.tenants.tenant import Caller, Tenant

# The serial number of the prefix before a page, and the page's tokens.
_Key: TypeAlias = tuple[int, bytes]
# Takes a sampled token, with the likely tokens and their log-probabilities if they were asked for. It returns whether
# the sequence is to stay in the queue.
OnToken: TypeAlias = Callable[[int, tuple[Array, Array] | None], bool]

_serials = itertools.count()


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Generation:
    """One sequence of a decoder, from its prompt to its last token."""

    def __init__(self, caller: Caller, priority: int, prompt: "array[int]", sampling: Sampling, on_token: OnToken):
        self.serial = next(_serials)
        self.caller = caller
        self.priority = priority
        self.tokens = array("i", prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.on_token = on_token
        self.pages = array("i")
        self.computed = 0  # tokens whose keys and values are in its pages
        self.indexed = 0  # leading pages whose tokens the prefix cache knows
        self.prefix = 0  # the serial number of those
        self.cached_tokens = 0  # of its prompt, which it did not have to compute
        self.uncompiled = 0  # the bytes of its grammar, until the worker has compiled that for a first token
        self.has_begun = self.was_set_aside = False

    @property
    def pending(self) -> int:
        """The tokens to compute before the next can be sampled."""
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        """Whether its next token costs no more than a token."""
        return len(self.tokens) - self.computed == 1 and not self.uncompiled


class _Cached(NamedTuple):
    page: int
    prefix: int  # the serial number of the prefix that it ends


class PageTable:
    """Gives out pages. A tenant's quota counts those that its sequences use, and not those that are only cached."""

    def __init__(self, pages: int, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._never_used = range(pages)
        self._free: list[int] = []
        self._users: dict[int, int] = {}  # by page
        self._cache: dict[_Key, _Cached] = {}
        self._keys: dict[int, _Key] = {}  # by page
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached pages without users, the longest idle first

    @property
    def available(self) -> int:
        return len(self._never_used) + len(self._free) + len(self._idle)

    def lacks(self, generation: Generation) -> int:
        """How many of the available pages it would take, if it has none yet."""
        shared, prefix = 0, _root(generation.caller.tenant)
        for index in range((len(generation.tokens) - 1) // PAGE_TOKENS):
            if (found := self._cache.get(_key(generation, index, prefix))) is None:
                break
            shared, prefix = shared + (found.page in self._users), found.prefix
        return pages_for(len(generation.tokens)) - shared

    def extend(self, generation: Generation) -> None:
        """Gives it pages for all of its tokens. There must be room for them, here and in its tenant's quota."""
        if not generation.pages:
            self.restart(generation)
            self.skip_cached(generation)
        for _ in range(pages_for(len(generation.tokens)) - len(generation.pages)):
            generation.pages.append(self._use(self._unused_page(), generation.caller.tenant))

    def skip_cached(self, generation: Generation) -> None:
        """Moves it past what its tenant has computed before. Its last token is always left, for the logits."""
        pages, tenant = generation.pages, generation.caller.tenant
        while (end := ((index := generation.indexed) + 1) * PAGE_TOKENS) < len(generation.tokens):
            if (found := self._cache.get(_key(generation, index, generation.prefix))) is None:
                return
            if index == len(pages):
                pages.append(self._use(found.page, tenant))
            elif pages[index] != found.page:
                self._leave(pages[index], tenant)
                pages[index] = self._use(found.page, tenant)
            if len(generation.tokens) == generation.prompt_length:
                generation.cached_tokens += end - generation.computed
            generation.indexed, generation.prefix, generation.computed = index + 1, found.prefix, end

    def index(self, generation: Generation) -> None:
        """Adds the pages that it has just filled to its tenant's cache."""
        while ((index := generation.indexed) + 1) * PAGE_TOKENS <= generation.computed:
            page = generation.pages[index]
            key = self._keys.get(page) or _key(generation, index, generation.prefix)
            if key not in self._cache:
                self._cache[key], self._keys[page] = _Cached(page, next(_serials)), key
            generation.indexed, generation.prefix = index + 1, self._cache[key].prefix

    def release(self, generation: Generation) -> None:
        for page in reversed(generation.pages):  # so that a cached prefix is evicted from its end
            self._leave(page, generation.caller.tenant)
        del generation.pages[:]

    def restart(self, generation: Generation) -> None:
        generation.computed = generation.indexed = 0
        generation.uncompiled = len(generation.sampling.grammar)
        generation.prefix = _root(generation.caller.tenant)
        if len(generation.tokens) == generation.prompt_length:
            generation.cached_tokens = 0

    def clear_cache(self) -> None:
        self._free += self._idle
        self._cache, self._keys, self._idle = {}, {}, OrderedDict()

    def _unused_page(self) -> int:
        """One that has been used before comes first, since a CPU has no memory behind the others yet."""
        if self._free:
            return self._free.pop()
        if self._never_used:
            page, self._never_used = self._never_used[0], self._never_used[1:]
            return page
        page, _ = self._idle.popitem(last=False)
        del self._cache[self._keys.pop(page)]
        return page

    def _use(self, page: int, tenant: Tenant) -> int:
        if page not in self._users:
            tenant.memory_bytes += self.page_bytes
            tenant.page_bytes += self.page_bytes
            self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1
        return page

    def _leave(self, page: int, tenant: Tenant) -> None:
        if users := self._users.pop(page) - 1:
            self._users[page] = users
            return
        tenant.return_memory(self.page_bytes)
        tenant.page_bytes -= self.page_bytes
        if page in self._keys:
            self._idle[page] = None
        else:
            self._free.append(page)


def _root(tenant: Tenant) -> int:
    """A hit shows in the time to the first token, so no two tenants' prefixes may have the same number."""
    return -1 - tenant.number


def _key(generation: Generation, index: int, prefix: int) -> _Key:
    return prefix, generation.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS].tobytes()
