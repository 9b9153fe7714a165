"""Reads a Hopper kernel's machine code for a race that no tool reports, and that a new compiler could bring back."""

import os
import re
import subprocess
import tempfile

import triton


def instructions_of(kernel):
    """Each one's address and text, without its predicate."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        listing = subprocess.check_output([tool, "-sass", file.name], text=True, env={"PATH": os.path.dirname(tool)})
    return [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?);", listing)]


def matrix_loop(instructions):
    jumps = [(int(jump[1], 16), at) for at, text in instructions if (jump := re.match(r"BRA.*0x(\w+)", text))]
    loops = [[text for at, text in instructions if first <= at <= last] for first, last in jumps if first < last]
    return min((loop for loop in loops if any("GMMA" in text for text in loop)), key=len)


def overwritten_operands(kernel):
    """The instructions that write to a register while a matrix instruction may still be reading it."""
    committed, open_group, races = [], set(), []
    for text in 2 * matrix_loop(instructions_of(kernel)):
        operation = text.split()[0]
        if "GMMA" in operation:
            if operand := re.search(r"R\d+, R(\d+), gdesc", text):
                open_group |= {int(operand[1]) + offset for offset in range(4)}
            if "gsb0" in text:
                committed, open_group = [*committed, open_group], set()
        elif operation.startswith("WARPGROUP.DEPBAR"):
            committed = committed[len(committed) - min(int(text.split()[-1], 16), len(committed)) :]
        elif target := re.match(r"\S+ R(\d+)", text):
            width = 4 if re.search(r"\.128|88\.4", operation) else 2 if re.search(r"\.64|WIDE|88\.2", operation) else 1
            if open_group.union(*committed) & {int(target[1]) + offset for offset in range(width)}:
                races.append(text)
    return races
