"""Torch modules on a real server, compared with the modules themselves."""

import asyncio
import copy
import gc
import logging
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorpier
from tensorpier import OdlaStatus
from tensorpier._remote.export import export
from tensorpier._remote.quiet import quietly
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.server import wait_until

pytestmark = pytest.mark.slow
INVALID = OdlaStatus.INVALID_PARAM
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(tmp_path_factory, state):
    tenants = {"user": {"upload": True}, "guest": {}}
    with KeyedServer(tmp_path_factory.mktemp("config"), tenants, state_dir=state) as running:
        yield running


@pytest.fixture
def pier(server, state):
    torch.manual_seed(0)
    with server.tenant("user") as client:
        yield client
        assert usage(client)["uploads"] == []
    wait_until(lambda: not list(state.glob("uploads/*")))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, extras, scale=1.0, unused=None, negate=False):
        y = self.linear(x + extras["shift"]) * scale @ extras["tables"][0] * extras["gain"]
        return {"y": y, "again": y, "x": x, "nothing": None, "ends": Pair(y.amin(1), y.argmax(1)), "rest": [y > 0]}


def convolutions():
    return nn.Sequential(
        nn.ReLU(inplace=True), nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5), nn.AdaptiveAvgPool2d(1)
    )


def test_a_training_module_runs_as_in_eval_at_any_batch_size_and_is_left_as_it_was(pier, capfd):
    module, example = convolutions().to(memory_format=torch.channels_last), torch.randn(1, 3, 8, 8)
    module(torch.randn(4, 3, 8, 8))
    module[1].eval()
    before, example_before = copy.deepcopy(module), example.clone()
    with pier.remote(module, example) as remote:
        assert [each.training for each in module.modules()] == [each.training for each in before.modules()]
        assert_close((module.state_dict(), example), (before.state_dict(), example_before), rtol=0, atol=0)
        assert repr(remote) == "<RemoteModule Sequential(input: [-1, 3, 8, 8])>"
        for rows in (1, 2, 70):
            x = torch.randn(rows, 8, 8, 3, requires_grad=True).permute(0, 3, 1, 2)
            assert_close(remote(x), before.eval()(x.clone()))
        assert "shape [-1, 3, 8, 8], but has [2, 3, 9, 8]" in refusal(INVALID, remote, torch.ones(2, 3, 9, 8))
        assert "cannot be empty" in refusal(INVALID, remote, torch.ones(0, 3, 8, 8))
        assert "must be a torch tensor" in refusal(INVALID, remote, example.numpy())
        assert "torch.float64" in refusal(OdlaStatus.UNSUPPORTED_DATATYPE, remote, example.double())
    assert "was freed" in refusal(OdlaStatus.FILE_NOT_EXIST, remote, example)
    assert capfd.readouterr() == ("", "")


def test_arguments_are_bound_as_forward_binds_them_and_results_keep_their_structure(pier):
    def extras(shift):
        return {"tables": [torch.randn(3, 5)], "gain": torch.rand(()), "shift": shift}

    module, same = Structured(), torch.randn(2, 4)
    with pier.remote(module, {"scale": 2.0, "x": same, "extras": extras(same)}) as remote:
        x, more = torch.randn(7, 4), dict(reversed(extras(torch.randn(7, 4)).items()))
        result = remote(x, more, 2.0, negate=False)
        assert_close(result, module(x, more, 2.0))
        assert (list(result), type(result["ends"])) == (list(module(x, more)), Pair)
        result["y"] += 1
        assert "'scale' was exported as the constant 2.0" in refusal(INVALID, remote, x, more, 3.0)
        assert "'scale' is in the example, but not" in refusal(INVALID, remote, x, more)
        assert "'negate' is not in the example" in refusal(INVALID, remote, x, more, 2.0, negate=True)
        assert "holds only where" in refusal(INVALID, remote, x[:3], more, 2.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_modules_take_and_give_their_type(pier, dtype):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(dtype).eval()
    with pier.remote(module, torch.randn(1, 5, 16, dtype=dtype), free_axes=[1]) as remote:
        x = torch.randn(3, 9, 16, dtype=dtype)
        assert_close(remote(x), module(x), atol=8 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_the_batch_may_be_on_another_axis_and_the_length_free(pier, kind):
    module = kind(4, 6)
    with pier.remote(module, (torch.randn(5, 1, 4),), batch_axis=1, free_axes={"input": 0}) as remote:
        x = torch.randn(9, 3, 4)
        assert_close(remote(x), module(x))


def test_a_query_that_may_attend_to_nothing_gives_zeros_as_in_torch(pier):
    def attend(x, mask):
        masks = mask, torch.where(mask, 0.0, -torch.inf)
        return [nn.functional.scaled_dot_product_attention(x, x, x, each) for each in masks]

    causal = torch.ones(1, 1, 5, 5, dtype=torch.bool).tril()
    with pier.remote(Calling(attend), (torch.randn(1, 2, 5, 4), causal)) as remote:
        x, left_padded = torch.randn(2, 2, 5, 4), torch.cat([causal, causal & (torch.arange(5) >= 2)])
        assert_close(remote(x, left_padded), attend(x, left_padded))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.view(2, 4) + 1, "only one value of args.0.shape[0]; batch_axis=None"),
        (lambda x: torch.stack([row + 1 for row in x]), "batch_axis=None fixes the batch"),
        (lambda x: x if x.sum() > 0 else -x, f"control flow depends on a tensor's values, at {__file__}:"),
        (lambda x: x * 2 if x.shape[0] > 20 else x + 0, "holds only where args.0.shape[0] <= 20"),
        (lambda x: x * 2 if x.shape[0] == 1 else x + 0, "is wrong for args.0 of [1, 4]: output has a relative error"),
        (lambda x: x + torch.randn_like(x), "other results on each call"),
        (lambda x: (x + 1, x.sum().item()), "output[1] is of type float"),
        (lambda x: torch.special.bessel_j0(x), "No ONNX function found for <OpOverload(op='prims.bessel_j0'"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused_quietly(pier, capfd, function, reason):
    assert reason in refusal(INVALID, pier.remote, Calling(function), torch.randn(2, 4))
    assert capfd.readouterr() == ("", "")


def test_a_branch_beyond_the_probes_is_refused_when_a_call_would_take_it(pier):
    module = Calling(lambda x: x * 2 if x.shape[0] > 500 else x / len(x))
    with pier.remote(module, torch.randn(1, 4)) as remote:
        assert_close(remote(x := torch.randn(500, 4)), module(x))
        assert "holds only where args.0.shape[0] <= 500" in refusal(INVALID, remote, torch.randn(501, 4))


def test_what_cannot_be_exported_is_named(pier):
    x, linear, counting = torch.ones(2, 4), nn.Linear(4, 2), Counting()
    assert "changes its buffer 'calls'" in refusal(INVALID, pier.remote, counting, x)
    assert counting.calls == 0
    assert "not from a builtin" in refusal(INVALID, pier.remote, torch.relu, x)
    assert "of type ndarray" in refusal(INVALID, pier.remote, linear, (x.numpy(),))
    assert "a tuple of arguments" in refusal(INVALID, pier.remote, linear, [x])
    assert "do not fit the module's forward" in refusal(INVALID, pier.remote, linear, {"y": x})
    assert "no axis 2 in input" in refusal(INVALID, pier.remote, linear, x, free_axes=[2])
    assert "the inputs are input" in refusal(INVALID, pier.remote, linear, x, free_axes={"x": [1]})
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        pier.remote(linear, torch.ones(2, 5))
    assert linear.training


def test_a_tenant_needs_the_right_to_upload(server):
    with server.tenant("guest") as pier:
        assert "may not upload" in refusal(OdlaStatus.FAILURE, pier.remote, nn.Tanh(), torch.ones(2))


def test_the_files_keep_weights_apart_and_hold_none_of_the_source(tmp_path):
    export(Calling(nn.Linear(256, 256)), torch.ones(1, 256), 0, (), tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").stat().st_size >= 4 * 256 * 256
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()


def test_an_async_client_has_one_with_a_fixed_batch_and_removes_it_as_it_closes(server, pier):
    module, x = Calling(lambda x: x @ x), torch.randn(3, 3)

    async def main():
        async with server.tenant("user", "http", tensorpier.AsyncClient) as client:
            remote = await client.remote(module, x, batch_axis=None)
            assert_close(await asyncio.gather(remote(x), remote(x.T)), [module(x), module(x.T)])
            assert usage(pier)["uploads"] == [remote.name]
        with pytest.raises(tensorpier.InvalidRequestError, match="is closed"):
            await remote(x)

    asyncio.run(main())


def test_one_that_is_dropped_is_removed(pier):
    pier.remote(nn.Tanh(), torch.ones(2))
    gc.collect()
    wait_until(lambda: usage(pier)["uploads"] == [])


def test_minilm_takes_a_tokenizers_result_and_gives_its_model_output(pier):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    with pier.remote(model, tokenizer("One row", return_tensors="pt"), free_axes=[1]) as remote:
        texts = ["A pier", "Many clients share one accelerator, and none starves another.", ""]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        result, expected = remote(**batch), model(**batch)
        assert type(result) is type(expected)
        assert_close(dict(result), dict(expected), atol=1e-4, rtol=1e-4)


def test_only_the_exporting_thread_is_silenced(capfd):
    level = logging.getLogger("torch.onnx").level
    with quietly():
        print("noise")
        logging.getLogger("torch.onnx.anything").error("noise")
        (other := threading.Thread(target=print, args=("progress",))).start()
        other.join()
    assert (capfd.readouterr(), logging.getLogger("torch.onnx").level) == (("progress\n", ""), level)


def test_the_sdk_imports_torch_only_for_this_call_and_names_the_extra(server):
    script = f"""
import sys, tensorpier
assert not {{"torch", "onnx", "onnxscript", "sympy"}} & set(sys.modules)
sys.modules["torch"] = None
tensorpier.Client({server.url("http")!r}, {server.key!r}).remote(None, None)
"""
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "needs torch and onnxscript" in failure and "[remote]" in failure
