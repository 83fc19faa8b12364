"""The devices that the conformance tests run on. `make test-gpu` names others in TEST_DEVICES."""

import os

DEVICES = os.environ.get("TEST_DEVICES", "cpu,torch-cpu").split(",")
TORCH_DEVICES = [device for device in DEVICES if device != "cpu"]
