import signal

import pytest

from cypris_proto.config import LogConfig
from cypris_proto.launch import Launch
from cypris_proto.process import Child


@pytest.mark.parametrize(
    ("number", "name"), [(signal.SIGTERM, "SIGTERM"), (signal.SIGRTMIN + 1, f"signal {signal.SIGRTMIN + 1}")]
)
def test_a_childs_obituary_names_the_signal(tmp_path, number, name):
    (tmp_path / "sleeper.py").write_text("import time; time.sleep(60)")
    child = Child("worker", "sleeper", Launch(LogConfig()), variables={"PYTHONPATH": str(tmp_path)})
    child.send_signal(number)
    assert child.obituary() == f"the worker was killed by {name}"
