"""Every kernel compiles for each card that we name, within its shared memory. No GPU is needed."""

import os
import subprocess
import sys

import pytest

from tests.support.compile_for import CARDS


@pytest.mark.slow
@pytest.mark.parametrize("name", CARDS)
def test_kernels_compile_and_fit(name, pytestconfig):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_for", name]
    listing = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    kernels = [line.split() for line in listing.splitlines()]
    assert {"_decode", "_prefill", "_truncate", "_dequantize"} <= {kernel for kernel, *_ in kernels}
    assert [(kernel, shared) for kernel, shared, _ in kernels if int(shared) > CARDS[name][1].shared_bytes] == []
    assert [kernel for kernel, _, races in kernels if int(races)] == []
