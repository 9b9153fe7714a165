"""Every kernel compiles for each card that we name, within its shared memory. No GPU is needed."""

import os
import subprocess
import sys

import pytest

from tests.support.compile_for import CARDS
from tests.support.eagle import write_head
from tests.support.families import NATIVE
from tests.support.models import write_tiny_model
from tests.support.poolers import write_pooler

pytestmark = pytest.mark.slow


def listing_of(root, module, *arguments):
    """The words of each line that it prints, without Triton's interpreter."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.support.{module}", *arguments]
    listing = subprocess.check_output(command, env=environment, cwd=root, text=True)
    return [line.split() for line in listing.splitlines()]


@pytest.mark.parametrize("name", CARDS)
def test_kernels_compile_and_fit(name, pytestconfig):
    kernels = listing_of(pytestconfig.rootpath, "compile_for", name)
    assert {"_decode", "_prefill", "_truncate", "_dequantize"} <= {kernel for kernel, *_ in kernels}
    assert [(kernel, shared) for kernel, shared, _ in kernels if int(shared) > CARDS[name][1].shared_bytes] == []
    assert [kernel for kernel, _, races in kernels if int(races)] == []


def test_no_family_leaves_a_kernel_to_compile_after_its_start(tmp_path, pytestconfig):
    families = dict(NATIVE.values())  # One case of each.
    for model_type, settings in families.items():
        write_tiny_model(tmp_path / model_type, model_type, **settings)
    write_head(tmp_path / "llama", tmp_path / "llama" / "head", 200)
    write_pooler(tmp_path / "bert")
    write_pooler(tmp_path / "roberta", "roberta", "ForSequenceClassification")
    names = [*families, "bert", "roberta"]
    late = listing_of(pytestconfig.rootpath, "late_kernels", "sm_90", *(tmp_path / name for name in names))
    assert sorted(late) == sorted([name] for name in (*names, "llama+extras"))
