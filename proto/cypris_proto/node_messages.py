"""Messages between the engine core and the relay on another node. `StartRanks` comes first."""

from msgspec import Struct

from cypris_proto.launch import NodeLaunch
from cypris_proto.worker_messages import Inspect, Report, ToWorker


class StartRanks(Struct, tag=True):
    launch: NodeLaunch
    environment: dict[str, str]  # The node's own values win.


class Logged(Struct, tag=True):
    """What the workers wrote to standard error."""

    text: bytes


ToNode = StartRanks | Inspect | ToWorker
FromNode = Report | Logged
