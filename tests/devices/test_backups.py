"""Kept tensors on a stand-in accelerator, whose worker takes them with it unless they have been copied to the host."""

import time
from pathlib import Path

import numpy as np
import pytest

from tensorpier import OdlaError, OdlaStatus
from tests.devices.stand_ins import Machine
from tests.support.arrays import floats
from tests.support.attending import attend, put_caches
from tests.support.server import Server

pytestmark = pytest.mark.slow

DEVICE = "ascend:0"


def test_what_has_gone_unchanged_survives_and_an_outdated_copy_is_never_served(tmp_path):
    machine = Machine(tmp_path).module("torch_npu", Path(__file__).with_name("npu_on_the_cpu.py").read_text())
    with Server("--device", DEVICE, env=machine.env) as server, server.client("http") as pier:
        kept = [pier.run_op("relu", [floats(length)], keep=True)[0] for length in (0, 3, 1_048_580)]
        still, changing = put_caches(pier, 100_000), put_caches(pier, 100_000)
        for caches in still, changing:
            attend(pier, caches, 0, 2)
        charged = pier.usage()[0]["device_seconds"]
        time.sleep(2)
        assert pier.usage()[0]["device_seconds"] == pytest.approx(charged, abs=1e-3)
        attend(pier, changing, 1, 4)
        server.kill_worker(DEVICE)
        for tensor in kept:
            np.testing.assert_array_equal(pier.run_op("relu", [tensor])[0], floats(*tensor.shape))
        assert attend(pier, still, 1, 4) == pytest.approx(3)
        try:
            outcome = changing[1].numpy()[0, :2, 0].tolist()  # only if the kill was slow in coming
        except OdlaError as error:
            outcome = error.status
        assert outcome in (OdlaStatus.PARTITION_RESET, [2, 4])
