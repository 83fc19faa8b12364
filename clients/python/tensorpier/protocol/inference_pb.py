"""The messages of inference/inference.proto."""

from tensorpier.protocol.descriptors import module_contents

globals().update(module_contents("inference/inference.proto"))
