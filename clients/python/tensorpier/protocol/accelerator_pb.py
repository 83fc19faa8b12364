"""The messages of tensorpier/v1/accelerator.proto."""

from tensorpier.protocol.descriptors import module_contents

globals().update(module_contents("tensorpier/v1/accelerator.proto"))
