"""What the server and the SDK agree on: statuses, element types, the tensor codec and the messages.

The names exported here are public. The submodules are shared plumbing and may change.
"""

from tensorpier._version import __version__
from tensorpier.protocol.element_types import ElementType, InfiniDtype, OdlaElementType
from tensorpier.protocol.statuses import InfiniDevice, InfiniStatus, OdlaStatus

__all__ = ["ElementType", "InfiniDevice", "InfiniDtype", "InfiniStatus", "OdlaElementType", "OdlaStatus", "__version__"]
