"""The device ops: those for which clients want an accelerator."""

from tensorpier_server.ops.nn import ascend, conv, layers, transformer

FAMILIES = (conv, layers, ascend, transformer)
DEFINITIONS = tuple(definition for family in FAMILIES for definition in family.DEFINITIONS)
