"""The process that decodes and preprocesses images. It keeps hostile files, transformers and its GIL out of a frontend.

Its setup is the model's `ImageInterface`. A job is a `Job`, whose bulk is the image. It answers with the fields of
`Processed`, and the image's `HoldImage` as the bulk; or with a status and a problem.
"""

import contextlib
import ctypes
import os
import resource
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from cypris.errors import BadRequestError
from cypris.images.processors import Processor, open_processor
from cypris.sandbox import answer_bulky_jobs, limit_memory
from cypris_proto.engine_messages import HoldImage
from cypris_proto.images import ImageInterface

MOST_SECONDS = 30  # Of processor time.
MOST_MEMORY = 4 * 2**30  # Beyond what the libraries take.
SMALL_SIDE = 512
KEPT_BYTES = 256 * 2**20  # Of freed memory.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

Answer = tuple[object, bytes]


class Job(NamedTuple):
    form: Literal["data URL", "file", "RGB"]
    size: tuple[int, int]  # Of RGB.
    is_small: bool
    salt: str


def _set_up(setup: Any) -> Callable[[Any, bytes], Answer]:
    from PIL import Image

    processor = open_processor(msgspec.convert(setup, ImageInterface))
    if not processor.needs_torch:  # Kept from it, transformers starts in a third of the time and memory.
        sys.modules.update(dict[str, Any](torch=None, torchvision=None))
    with contextlib.suppress(Exception):  # This is for the imports. A client's image will show any fault.
        processor.process(Image.new("RGB", (64, 64)), "")
    with contextlib.suppress(OSError):
        limit_memory(int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MOST_MEMORY)
    return partial(_answer, processor)


def _reuse_memory() -> None:
    """glibc would map each large array anew, and the faults of its pages take longer than the arithmetic."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)


def _answer(processor: Processor, given: Any, bulk: bytes) -> Answer:
    from PIL import Image

    from cypris.images.decoding import UnreadableError, file_of, read_file

    job = Job(*given)
    try:
        if job.form == "RGB":
            image = Image.frombytes("RGB", job.size, bulk)
        else:
            image = read_file(bulk if job.form == "file" else file_of(bulk))
        if job.is_small:
            image.thumbnail((SMALL_SIDE, SMALL_SIDE))
        fields = msgspec.structs.asdict(processor.process(image, job.salt))
        message = msgspec.msgpack.encode(HoldImage(fields.pop("image")))
        return fields, message
    except UnreadableError as error:
        return [400, str(error)], b""
    except BadRequestError as error:
        return [400, error.problem], b""
    except MemoryError:
        return [400, f"the image needs more than the limit of {MOST_MEMORY // 2**20} MiB of memory"], b""
    except Exception as error:
        traceback.print_exc()
        return [500, f"the image processor failed with {type(error).__name__}; the server's log has the cause"], b""


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"  # It would warn that torch is missing.
    _reuse_memory()
    answer_bulky_jobs(_set_up, lambda _: MOST_SECONDS)
