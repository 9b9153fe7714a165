"""Takes a card's paths on the CPU: Triton's kernels in its interpreter, padded steps, and the rules of CUDA graphs."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map
from triton.runtime.interpreter import InterpretedFunction

from cypris_kernels import cpu
from cypris_kernels.linear.epilogue import arrivals_on
from cypris_workers.runner.launching.buckets import Buckets
from cypris_workers.runner.launching.graphs import Graphs

SYNCING = ("_local_scalar_dense", "aten.item", "nonzero", "masked_select", "unique", "bincount", "equal", "lift_fresh")


def outline(arguments):
    """All that a graph fixes of them, except addresses."""
    return repr(tree_map(lambda value: (value.shape, value.dtype) if torch.is_tensor(value) else value, arguments))


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not any(name in str(operator) for name in SYNCING), f"{operator} takes the host's part"
        if not operator.is_view:
            self.launches.append((str(operator), outline((arguments, options))))
        return operator(*arguments, **options or {})

    def run(self, function, shape):
        interpret = InterpretedFunction.run

        def launch(kernel, *arguments, **options):
            self.launches.append((kernel.fn.__name__, outline((arguments, options))))
            with _disable_current_modes():
                return interpret(kernel, *arguments, **options)

        def refuse(tensor):
            raise AssertionError("tolist takes the host's part")

        with (
            mock.patch.object(InterpretedFunction, "run", launch),
            mock.patch.object(torch.Tensor, "tolist", refuse),
            self,
        ):
            function(shape)
        return self.launches


@contextlib.contextmanager
def pretended_card():
    """Yields the launches of each forward shape, which every later step of that shape has to repeat.

    Memory that nothing has written holds NaN, as it may on a card.
    """
    captured = {}
    arrivals_on(torch.device("cpu"))  # On a card, compiling the kernels makes it before any capture.

    def replay(graphs, function, shape):
        if function.__name__ != "_forward":
            function(shape)
            return
        with mock.patch.object(torch.Tensor, "is_cuda", True), mock.patch.object(cpu, "takes", lambda tensor: False):
            launches = Recording().run(function, shape)
        for first, again in zip(captured.setdefault(shape, launches), launches, strict=True):
            assert first == again, f"a step of {shape} launched {first}, and another {again}"

    torch.use_deterministic_algorithms(True)
    try:
        with (
            mock.patch.object(Graphs, "run", replay),
            mock.patch.object(Buckets, "pad", lambda sizes, n, _: sizes.fit(n)),
        ):
            yield captured
    finally:
        torch.use_deterministic_algorithms(False)
