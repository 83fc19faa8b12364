"""The queue's logic alone. An item here is its client's name and its true cost."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorpier import UnavailableError
from tensorpier_server.sharing.fair_queue import MAX_CLIENTS, FairQueue

COSTS = st.floats(0.001, 1.0)


def new_queue():
    return FairQueue(max_waiting=10_000, max_waiting_bytes=10**9)


def push(queue, client, cost=1.0, **options):
    return queue.push(client, (client, cost), 1, **options)


def serve_one(queue, estimate=1.0):
    ticket = queue.pop(lambda item: estimate)
    queue.settle(ticket, ticket.item[1])
    return ticket.item


@given(st.lists(st.tuples(COSTS, st.integers(2, 30)), min_size=2, max_size=5), COSTS)
def test_busy_clients_get_equal_time_whatever_their_sizes_depths_and_estimates(clients, estimate):
    queue, used = new_queue(), Counter({str(index): 0.0 for index in range(len(clients))})
    for index, (cost, depth) in enumerate(clients):
        for _ in range(depth):
            push(queue, str(index), cost)
    for _ in range(300):
        client, cost = serve_one(queue, estimate)
        used[client] += cost
        push(queue, client, cost)
        assert max(used.values()) - min(used.values()) <= max(cost for cost, _ in clients) + 1e-9


def test_a_newcomer_goes_next_and_has_earned_no_credit():
    queue = new_queue()
    for _ in range(500):
        push(queue, "flood")
    for _ in range(100):
        serve_one(queue)
    for _ in range(10):
        push(queue, "late")
    order = [serve_one(queue)[0] for _ in range(10)]
    assert order[0] == "late"
    assert order.count("late") in (5, 6)


def test_a_debt_outlasts_a_gap_between_requests():
    queue = new_queue()
    push(queue, "heavy", 10.0)
    for _ in range(20):
        push(queue, "light")
    assert serve_one(queue)[0] == "heavy"
    push(queue, "heavy", 10.0)
    assert [serve_one(queue)[0] for _ in range(10)] == ["light"] * 10


def test_priority_orders_only_a_clients_own_requests():
    queue = new_queue()
    tickets = {level: push(queue, "a", priority=level) for level in (5, 0, 1)}
    other = push(queue, "b", priority=9)
    assert [queue.pop(lambda item: 1.0) for _ in range(4)] == [tickets[1], other, tickets[0], tickets[5]]


def test_companions_come_in_fair_order_and_only_so_far_ahead():
    queue = new_queue()
    for client in ["flood"] * 50 + ["b", "c"]:
        push(queue, client, group="model")
    push(queue, "d", group="other")
    assert queue.pop(lambda item: 1.0).item[0] == "flood"
    companions = [ticket.item[0] for ticket in queue.pop_companions("model", 3.0, lambda item: 1.0)]
    assert companions == ["b", "c", "flood", "flood", "flood"]
    assert queue.pop(lambda item: 1.0).item[0] == "d"


def test_names_beyond_the_bound_share_one_place():
    queue = FairQueue(max_waiting=2, max_waiting_bytes=100)
    for index in range(MAX_CLIENTS + 2):
        push(queue, str(index))
    with pytest.raises(UnavailableError, match="other clients"):
        push(queue, "one more")


@given(
    st.lists(
        st.tuples(st.sampled_from(["push", "push", "pop", "join", "remove", "settle", "requeue"]), st.integers(0, 11))
    )
)
def test_no_ticket_is_lost_or_taken_twice(steps):
    queue, waiting, running = new_queue(), [], []

    def take(tickets):
        for ticket in tickets:
            waiting.remove(ticket)
            running.append(ticket)

    for action, number in steps:
        if action == "push":
            waiting.append(push(queue, str(number % 3), priority=number % 4, group=number % 2 or None))
        elif action == "pop" and waiting:
            take([queue.pop(lambda item: 0.5)])
        elif action == "join":
            take(queue.pop_companions(1, number, lambda item: 0.5))
        elif action == "remove" and waiting:
            queue.remove(waiting.pop(number % len(waiting)))
        elif action in ("settle", "requeue") and running:
            ticket = running.pop(number % len(running))
            queue.settle(ticket, number / 10, requeue=action == "requeue")
            waiting += [ticket] * (action == "requeue")
        assert len(queue) == len(waiting)
    while waiting:
        take([queue.pop(lambda item: 0.5)])
    assert queue.pop(lambda item: 0.5) is None
