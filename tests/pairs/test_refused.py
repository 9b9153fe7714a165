"""Each restriction, as `cypris run` reports it."""

import openai
import pytest

from tests.pairs.checkpoints import write_checkpoints
from tests.pairs.running import FLAGS, command, image_part
from tests.pairs.servers import alone
from tests.pairs.table import RESTRICTIONS
from tests.support.gguf_files import write_gguf
from tests.support.models import write_tiny_model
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


def test_a_gguf_file_refuses_an_image(tmp_path):
    """No option asks for images, so there is nothing to refuse at the start."""
    write_gguf(path := tmp_path / "model.gguf", write_tiny_model(tmp_path / "original"))
    with (
        Server("run", path, *FLAGS) as server,
        pytest.raises(openai.BadRequestError, match="GGUF file reads only text"),
    ):
        server.chat([{"role": "user", "content": [image_part()]}])
