"""The queue's logic alone. An item here is its sender's name and its true cost."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import UnavailableError
from tensorpier_server.scheduler.fair_queue import MAX_CLIENTS, FairQueue
from tests.scheduler.simulation import caller

COSTS = st.floats(0.001, 1.0)


class Queue(FairQueue):
    """Senders are written `tenant` or `tenant/client`."""

    def __init__(self, **weights):
        super().__init__(clock=lambda: 0.0)
        self.callers = {name: caller(name, weight) for name, weight in weights.items()}

    def send(self, sender, cost=1.0, **options):
        tenant, _, client = sender.partition("/")
        who = self.callers.setdefault(tenant, caller(tenant))
        return self.push(who._replace(client=client), (sender, cost), 1, **options)

    def pop(self, estimate=1.0):
        entry = self.first()
        self.take(entry, estimate)
        return entry

    def serve_one(self, estimate=1.0):
        entry = self.pop(estimate)
        self.settle(entry, entry.item[1])
        return entry.item


@given(st.lists(st.tuples(COSTS, st.integers(2, 30), st.floats(0.1, 10)), min_size=2, max_size=5), COSTS)
def test_busy_tenants_get_time_by_weight_whatever_their_sizes_depths_names_and_estimates(tenants, estimate):
    weights = {str(index): weight for index, (*_, weight) in enumerate(tenants)}
    queue, used = Queue(**weights), dict.fromkeys(weights, 0.0)
    for index, (cost, depth, _) in enumerate(tenants):
        for number in range(depth):
            queue.send(f"{index}/{number % 4}", cost)
    for _ in range(300):
        sender, cost = queue.serve_one(estimate)
        used[sender[0]] += cost / weights[sender[0]]
        queue.send(sender, cost)
        assert max(used.values()) - min(used.values()) <= max(cost / weight for cost, _, weight in tenants) + 1e-9


@given(st.lists(st.tuples(COSTS, st.integers(2, 30)), min_size=2, max_size=5))
def test_a_tenants_busy_clients_get_equal_time(clients):
    queue, used = Queue(), Counter({f"t/{index}": 0.0 for index in range(len(clients))})
    for index, (cost, depth) in enumerate(clients):
        for _ in range(depth):
            queue.send(f"t/{index}", cost)
    for _ in range(200):
        sender, cost = queue.serve_one()
        used[sender] += cost
        queue.send(sender, cost)
        assert max(used.values()) - min(used.values()) <= max(cost for cost, _ in clients) + 1e-9


@pytest.mark.parametrize(("flood", "late"), [("flood", "late"), ("t/flood", "t/late")])
def test_a_newcomer_goes_next_and_has_earned_no_credit(flood, late):
    queue = Queue()
    for _ in range(500):
        queue.send(flood)
    for _ in range(100):
        queue.serve_one()
    for _ in range(10):
        queue.send(late)
    order = [queue.serve_one()[0] for _ in range(10)]
    assert order[0] == late
    assert order.count(late) in (5, 6)


def test_a_debt_outlasts_a_gap_between_requests_but_not_an_idle_device():
    queue = Queue()
    queue.send("heavy", 10.0)
    for _ in range(20):
        queue.send("light")
    assert queue.serve_one()[0] == "heavy"
    queue.send("heavy", 100.0)
    assert [queue.serve_one()[0] for _ in range(10)] == ["light"] * 10
    while queue:
        queue.serve_one()
    for sender in ("heavy", "light", "light"):
        queue.send(sender)
    assert queue.serve_one()[0] == "heavy"


def test_priority_orders_only_a_clients_own_requests():
    queue = Queue()
    entries = {level: queue.send("a", priority=level) for level in (5, 0, 1)}
    other = queue.send("b", priority=9)
    assert [queue.pop() for _ in range(4)] == [entries[1], other, entries[0], entries[5]]


def test_companions_come_in_fair_order_and_rivals_only_so_far_ahead():
    queue = Queue()
    for sender in ["first"] + ["flood"] * 50 + ["b"]:
        queue.send(sender, group="model")
    queue.send("d", group="other")
    companions = [entry.item[0] for entry in queue.take_companions(queue.pop(), 1.0, lambda item: 1.0, 64)]
    assert companions == ["flood", "b", "flood", "flood"]
    assert queue.pop().item[0] == "d"


def test_a_keys_bound_covers_all_of_its_names():
    queue, who = Queue(), caller("t", max_queue=2)
    for name in "ab":
        queue.push(who._replace(client=name), None, 1)
    with pytest.raises(UnavailableError, match="tenant 't' is full"):
        queue.push(who._replace(client="c"), None, 1)


def test_names_beyond_the_bound_share_one_place():
    queue, who = Queue(), caller("anonymous", keyed=False, max_queue=2)
    for index in range(MAX_CLIENTS + 2):
        queue.push(who._replace(client=str(index)), None, 1)
    with pytest.raises(UnavailableError, match="max_queue"):
        queue.push(who._replace(client="one more"), None, 1)


ACTIONS = st.sampled_from(["push", "push", "pop", "join", "remove", "settle", "requeue", "recharge"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 59))))
def test_no_entry_is_lost_or_taken_twice(steps):
    queue, waiting, running = Queue(), [], []

    def take(entries):
        for entry in entries:
            waiting.remove(entry)
            running.append(entry)

    for action, number in steps:
        if action == "push":
            waiting.append(queue.send(f"{number % 3}/{number % 5}", priority=number % 4, group=number % 2 or None))
        elif action == "pop" and waiting:
            take([queue.pop(0.5)])
        elif action == "join" and running:
            take(queue.take_companions(running[-1], number, lambda item: 0.5, 64))
        elif action == "remove" and waiting:
            queue.remove(waiting.pop(number % len(waiting)))
        elif action == "recharge" and running:
            queue.raise_charge(running[0], number / 10)
        elif action in ("settle", "requeue") and running:
            entry = running.pop(number % len(running))
            queue.settle(entry, number / 10, requeue=action == "requeue")
            waiting += [entry] * (action == "requeue")
        assert len(queue) == len(waiting)
        assert {line[0].client for line in queue.heads(5, 2)} == {entry.client for entry in waiting}
    while waiting:
        take([queue.pop(0.5)])
    assert not list(queue.heads(5, 2))
