"""Each restriction, as `cypris run` reports it."""

import pytest

from tests.pairs.checkpoints import write_checkpoints
from tests.pairs.running import command
from tests.pairs.servers import alone
from tests.pairs.table import RESTRICTIONS
from tests.support.server import START_SECONDS, Server, Service

pytestmark = pytest.mark.slow


def name_of(restriction):
    return " with ".join(side.name for side in restriction.sides)


@pytest.mark.parametrize("restriction", RESTRICTIONS, ids=name_of)
def test_the_start_names_both_sides(restriction, tmp_path_factory):
    setup, folder = alone(*restriction.sides), tmp_path_factory.mktemp("pairs")
    write_checkpoints(setup, folder)
    with (Server if restriction.starts else Service)(*command(setup, folder)) as service:
        assert restriction.starts or service.process.wait(START_SECONDS) == 1
        lines = [line for line in service.log.replace(str(folder), "").splitlines() if "INFO" not in line]
        assert any(all(word in line for word in restriction.words) for line in lines)
        assert "Traceback" not in service.log
