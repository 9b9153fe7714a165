"""Runs the tools that write checkpoints. Their requirements conflict, so each has an environment in .tools.

An environment holds the packages of one file in requirements/, and takes the rest, torch above all, from ours.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import threading
import venv
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / ".tools"
INSTALLING = threading.Lock()  # Several tools share an environment.
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "GPTQMODEL_CPU_WORKERS": "2",  # It fails to start with the number that it would choose for two cores.
    "GPTQMODEL_DISABLE_PACK_EXT": "1",  # Compiling takes longer than these small models take without.
    "OMP_NUM_THREADS": "1",  # Tools run side by side.
    "TORCHDYNAMO_DISABLE": "1",
}


@dataclass(frozen=True)
class Tool:
    requirements: str
    writer: str

    def write(self, jobs, folder):
        """Runs the writer on all the jobs at once, since importing a tool is slow. See writers/jobs.py."""
        with INSTALLING:
            python = environment(self.requirements)
        (folder / "jobs.json").write_text(json.dumps(jobs))
        run(python, HERE / "writers" / f"{self.writer}.py", "jobs.json", cwd=folder)


def environment(name):
    """Returns its Python."""
    folder, requirements = TOOLS / name, HERE / "requirements" / f"{name}.txt"
    python, installed = folder / "bin" / "python", folder / "requirements.txt"
    if not (python.exists() and installed.exists() and installed.read_text() == requirements.read_text()):
        venv.create(folder, clear=True, symlinks=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
        run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-compile", "-r", requirements)
        shutil.copy(requirements, installed)
    return python


def run(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | VARIABLES
    done = subprocess.run(command, cwd=cwd, env=variables, input="", capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
