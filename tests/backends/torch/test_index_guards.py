"""An index out of range is refused, exactly where torch's CPU kernels would refuse it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tensorpier import OdlaError, OdlaStatus
from tensorpier_server.spec.config_tensors import Listed, Listing
from tests.support import onnx_models
from tests.support.devices import DEVICES, require_onnx
from tests.support.keyed_server import refusal
from tests.support.server import Server, wait_until
from tests.support.torch_models import ROWS, TABLE, TORCH_CPU, Function, Loaded, save

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning", "ignore:index_reduce")  # within torch

INVALID = OdlaStatus.INVALID_PARAM
GUARDED = "gives an index out of range"


def _without_grad(x, table):
    with torch.no_grad():
        return functional.embedding(x, table)


def _assigned(x, table):
    result = table.clone()
    result[:, x] = result[:, :1] * 2
    return result


LOOKUPS = {
    "embedding": lambda x, table: functional.embedding(x, table),
    "embedding of int32": lambda x, table: functional.embedding(x.clamp(-99, 99).int(), table),
    "embedding_bag": lambda x, table: functional.embedding_bag(x[None], table),
    "index": lambda x, table: table[x],
    "index on two axes": lambda x, table: table[x, x - 1],
    "index after a mask": lambda x, table: table.view(2, 4, 5)[torch.eye(2, 4, dtype=torch.bool), x[:1]],
    "index_put": _assigned,
    "index_select": lambda x, table: table.index_select(-1, x),
    "index_add": lambda x, table: table.index_add(0, x, table[:2]),
    "index_copy": lambda x, table: table.index_copy(0, x, table[:1].expand(2, 4)),
    "index_fill": lambda x, table: table.index_fill(1, x, 7),
    "index_reduce": lambda x, table: table.index_reduce(0, x, table[:2], "amax"),
    "gather": lambda x, table: table.gather(1, x[None]),
    "scatter": lambda x, table: table.scatter(0, x[None], 7),
    "scatter_add_": lambda x, table: table.clone().scatter_add_(1, x[None], table),
    "scatter_reduce": lambda x, table: table.scatter_reduce(1, x[None], table, "sum"),
    "take": lambda x, table: table[:2].take(x),
    "put": lambda x, table: table[:2].put(x, table[0, 1:3], accumulate=True),
    "take_along_dim": lambda x, table: table.take_along_dim(x[None], 1),
    "one_hot": lambda x, table: functional.one_hot(x, 6),
    "cross_entropy": lambda x, table: functional.cross_entropy(table[:2], x, ignore_index=-5, reduction="none"),
    "max_unpool2d": lambda x, table: functional.max_unpool2d(table[None, 1:2, :2] * 0 + 1, x.view(1, 1, 2), 2),
    "in a block": _without_grad,
    "in a branch": lambda x, table: torch.cond(x[1] == 1, lambda: table[x], lambda: table[:2].clone()),
}


@pytest.mark.parametrize(
    ("name", "decompose"),
    [
        *((name, False) for name in LOOKUPS),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("embedding_bag", "index_put", "scatter_add_")),
    ],
)
def test_an_index_is_judged_as_torch_judges_it(tmp_path, name, decompose):
    module = Function(LOOKUPS[name], table=TABLE)
    loaded = Loaded(save(tmp_path / "model.pt2", module, torch.tensor([2, 1]), shapes=None, decompose=decompose))
    refused = 0
    for value in [*range(-12, 13), 2**40, -(2**40)]:
        x = np.array([value, 1])
        try:
            due = module(torch.from_numpy(x))
        except (RuntimeError, IndexError):
            due = None
        # torch reads any number at all as an index of take_along_dim, modulo the axis.
        if due is None or (name == "take_along_dim" and not -4 <= value < 4):
            assert f"input 'x' {GUARDED}" in refusal(INVALID, loaded, {"x": x}), value
            refused += 1
        else:
            np.testing.assert_array_equal(loaded({"x": x})["output0"], due, str(value))
    assert 2 < refused < 25


def test_offsets_of_bags_must_be_in_order(tmp_path):
    module = Function(lambda x, table: functional.embedding_bag(torch.arange(5), table, x), table=TABLE)
    loaded = Loaded(save(tmp_path / "model.pt2", module, torch.tensor([0, 2, 3])))
    for offsets in ([0, 0, 5], [0], [0, 4]):
        np.testing.assert_array_equal(loaded({"x": np.array(offsets)})["output0"], module(torch.tensor(offsets)))
    for offsets in ([1, 2], [0, 6], [0, 3, 2], [0, -1]):
        assert GUARDED in refusal(INVALID, loaded, {"x": np.array(offsets)})


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.positions = nn.Embedding(50, 4), nn.Embedding(2, 4), nn.Embedding(8, 4)

    def forward(self, ids, kinds):
        return self.words(ids) + self.kinds(kinds) + self.positions(torch.arange(ids.shape[1]))


def test_the_refusal_names_the_input_at_fault_as_clients_know_it(tmp_path):
    free, ones = {**ROWS, 1: Dim("length")}, torch.ones(2, 3, dtype=torch.int64)
    path = save(tmp_path / "model.pt2", Text(), ones, ones.clone(), shapes=(free, free))
    loaded = Loaded(path, listing=Listing([Listed("TOKENS__0", None, None, None, False)]))

    def refused(length, word, kind):
        return refusal(INVALID, loaded, {"ids": np.full((1, length), word), "kinds": np.full((1, length), kind)})

    assert f"input 'TOKENS__0' {GUARDED} at node 'embedding'" in refused(8, 50, 1)
    assert f"input 'kinds' {GUARDED}" in refused(8, 49, 2)
    assert "an axis of size 8" in refused(9, 49, 1)


def test_a_loop_remembers_a_bad_index_from_any_pass(tmp_path):
    def summed(x, table):
        def step(at, total):
            return at + 1, total + table.index_select(0, x.index_select(0, at[None]))

        return torch.while_loop(lambda at, total: at < 3, step, (torch.tensor(0), torch.zeros(1, 4)))[1]

    loaded = Loaded(save(tmp_path / "model.pt2", Function(summed, table=TABLE), torch.tensor([0, 1, 2]), shapes=None))
    assert loaded({"x": np.array([1, 1, 2])})["output0"][0, 0] == 16
    assert GUARDED in refusal(INVALID, loaded, {"x": np.array([10, 1, 2])})


def test_an_empty_table_takes_no_index(tmp_path):
    path = save(tmp_path / "model.pt2", Function(lambda x: x[torch.zeros(1, dtype=torch.int64)]), torch.ones(2, 4))
    with pytest.raises(OdlaError, match="failed on input 'x': index out of range"):
        Loaded(path, TORCH_CPU)({"x": torch.ones(0, 4)})


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_bad_id_in_a_batch_fails_only_its_own_request(tmp_path, device, threads):
    require_onnx(device)  # for the model that holds the device
    save(tmp_path / "lookup.pt2", Function(LOOKUPS["embedding"], table=TABLE), torch.tensor([0, 1]))
    onnx_models.save(onnx_models.spin(), tmp_path / "spin.onnx")
    with Server("--models", tmp_path, "--device", device, "--no-short-lane") as server:

        def send_together(ids):
            def send(at):
                with server.client("http") as pier:
                    return pier.infer("lookup", {"x": [ids[at]]})["output0"]

            with server.device_held():
                calls = [threads.submit(send, at) for at in range(len(ids))]
                server.wait_for_queue(len(ids))
            return [call.exception() or call.result() for call in calls]

        def largest_batch():
            send_together([1, 2, 3, 4])
            return max(int(each["batch_size"]) for each in server.statistics("lookup")["batch_stats"])

        wait_until(lambda: largest_batch() == 4)
        first, too_large, second, negative = send_together([9, 10, 0, -1])
        np.testing.assert_array_equal([first[0], second[0]], TABLE[[9, 0]])
        for failure in (too_large, negative):
            assert (failure.status, f"input 'x' {GUARDED}" in str(failure)) == (INVALID, True)
        assert server.status()["worker_restarts"] == 0


@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_a_mask_may_select_no_more_places_than_its_source_has_elements(tmp_path, shape):
    module = Function(lambda x, table: table[:2, :3].masked_scatter(x, table[9]), table=TABLE)
    loaded = Loaded(save(tmp_path / "model.pt2", module, torch.zeros(shape, dtype=torch.bool), shapes=None))
    x = np.ones(shape, bool)
    assert f"input 'x' {GUARDED}" in refusal(INVALID, loaded, {"x": x})
    x[..., 1] = False
    np.testing.assert_array_equal(loaded({"x": x})["output0"], module(torch.from_numpy(x)))
