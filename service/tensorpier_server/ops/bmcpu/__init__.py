"""The ops of Sophgo's bmcpu library, under its op numbers and with its param structs."""

from tensorpier_server.ops.bmcpu import detection, indexing, nms, numeric, regions, sampling

FAMILIES = (detection, nms, regions, sampling, indexing, numeric)
DEFINITIONS = tuple(definition for family in FAMILIES for definition in family.DEFINITIONS)
