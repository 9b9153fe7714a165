"""Takes a batch from its input to its output. The model loads last, and only if a line needs it."""

import io
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from cypris.bodies.decoding import Json
from cypris.catalog import check_name
from cypris.embeddings import dialects
from cypris.errors import ApiError, BadRequestError
from cypris.offline.batch.ledger import Ledger, Line
from cypris.offline.batch.lines import Envelope, numbered_lines
from cypris.offline.batch.results import Results, failure, model_digest, result_id, success
from cypris.offline.engine import EngineError, LocalEngine
from cypris.offline.feed import AnyJob, Job, PoolingJob, chat_job, feed
from cypris.offline.progress import Progress
from cypris.openai.intake import prepare
from cypris.openai.schema import ChatBody
from cypris.terminal.escapes import printable
from cypris_proto.config import AdapterConfig, BatchConfig, ModelConfig
from cypris_proto.errors import StartupError

MOST_NAMED = 10  # Failed lines, and unknown fields, in the log.

log = logging.getLogger(__name__)


def run_batch(
    options: BatchConfig,
    model: ModelConfig,
    start_engine: Callable[[], LocalEngine],
    loud: bool,
    adapters: AdapterConfig,
) -> int:
    """Returns the exit status: 0 when every line has its result, unless all of them are errors."""
    try:
        with ExitStack() as stack:
            name = options.input_file
            source = stack.enter_context(open(sys.stdin.fileno() if name == "-" else name, "rb"))
            ledger = stack.enter_context(closing(Ledger()))
            results = stack.enter_context(closing(Results(options.output_file, ledger, os.fstat(source.fileno()))))
            batch = _Batch(options, model, adapters, ledger, results)
            batch.read(source)
            return batch.answer(start_engine, loud)
    except OSError as error:
        raise StartupError(f"{error.filename or options.output_file}: {error.strerror}") from None
    except sqlite3.Error as error:
        raise StartupError(f"cannot keep a copy of the input in the temporary folder (see TMPDIR): {error}") from None
    except EngineError as error:
        raise StartupError(str(error)) from None


class _Batch:
    def __init__(
        self, options: BatchConfig, model: ModelConfig, adapters: AdapterConfig, ledger: Ledger, results: Results
    ) -> None:
        self._options, self._ledger, self._results = options, ledger, results
        self._digest = model_digest(model)
        # By name. A line's result depends on its own adapter only, so others may be added before a resume.
        self._digests = dict.fromkeys(model.served_model_name or (model.model,), self._digest)
        self._digests |= {source.name: self._digest + os.path.normpath(source.path) for source in adapters.named()}
        self._ignored: set[str] = set()
        self._failures, self._started = 0, time.monotonic()

    def read(self, source: io.BufferedReader) -> None:
        for number, text in numbered_lines(source):
            self._enter(number, text)
        if not self._ledger.total:
            raise StartupError(f"{self._options.input_file} holds no requests")
        if self._ignored:
            log.warning("Ignoring unknown fields: %s.", ", ".join(sorted(self._ignored)))
        if not self._options.overwrite:
            self._results.recall(with_errors=not self._options.retry_failed)

    def answer(self, start_engine: Callable[[], LocalEngine], loud: bool) -> int:
        (succeeded, failed), to_run = self._counts(), self._ledger.count_to_run()
        if succeeded + failed:
            hint = f" --retry-failed would run the {failed} that failed again." if failed else ""
            log.info("%d of %d lines have results from an earlier run.%s", succeeded + failed, self._ledger.total, hint)
        if to_run:
            self._generate(start_engine(), Progress(to_run, "requests", shown=loud))
        else:
            self._write_refusals()
        self._results.tidy()
        succeeded, failed = self._counts()
        log.log(
            logging.WARNING if failed else logging.INFO,
            "Finished in %.1f s: %d succeeded and %d failed. The results are in %s.",
            *(time.monotonic() - self._started, succeeded, failed, self._options.output_file),
        )
        return 0 if succeeded else 1

    def _enter(self, number: int, text: bytes) -> None:
        custom_id = None
        try:
            envelope = Envelope(text)
            if first := self._ledger.number_of_custom_id(given := envelope.custom_id()):
                raise BadRequestError("custom_id", f"{given!r} is already used on line {first}")
            custom_id = given
            request = envelope.request()
            check_name(self._digests, request.body.model)
        except ApiError as error:
            line = Line(number, result_id(self._digest, text, f"{number} {error}"), custom_id)
            self._ledger.add(line, self._failure(line, error), refused=True)
        else:
            digest = self._digests.get(request.body.model or "", self._digest)
            self._ledger.add(Line(number, result_id(digest, text), custom_id), text, refused=False)
            self._ignored.update(repr(name[:64]) for name in request.ignored[: MOST_NAMED - len(self._ignored)])

    def _generate(self, engine: LocalEngine, progress: Progress) -> None:
        try:
            with closing(engine), progress:
                self._write_refusals()
                engine.run(feed(self._jobs(engine), engine.rows, progress), progress.draw)
        except BaseException:
            remedy = " Run the same command again to resume." if self._results.resumable else ""
            log.warning("Stopped with results for %d of %d lines.%s", sum(self._counts()), self._ledger.total, remedy)
            raise

    def _write_refusals(self) -> None:
        self._results.tidy()
        for line, result in self._ledger.unanswered(refused=True):
            self._results.write(line.number, result, failed=True)

    def _jobs(self, engine: LocalEngine) -> Iterator[AnyJob | None]:
        for line, text in self._ledger.unanswered(refused=False):
            try:
                yield self._job(engine, line, text)
            except Exception as error:  # Of any kind, or every later run would end at this line too.
                self._fail(line, error if isinstance(error, ApiError) else ApiError(500, repr(error)))
                yield None

    def _job(self, engine: LocalEngine, line: Line, text: bytes) -> AnyJob:
        body = Envelope(text).request().body
        model = engine.catalog.model(body.model)
        succeed, fail = partial(self._succeed, line), partial(self._fail, line)
        if isinstance(body, dialects.Body):
            return PoolingJob(dialects.prepare(body, engine.client, model), len(text), succeed, fail)

        def make() -> Job:
            generation, wording = prepare(body, engine.client, model, self._options)
            return Job(generation, lambda deltas: succeed(wording.whole(deltas)), fail)

        return chat_job(engine.client, model, body, make, fail) if isinstance(body, ChatBody) else make()

    def _succeed(self, line: Line, reply: Json) -> None:
        self._results.write(line.number, success(line, reply), failed=False)

    def _fail(self, line: Line, error: ApiError) -> None:
        self._results.write(line.number, self._failure(line, error), failed=True)

    def _failure(self, line: Line, error: ApiError) -> bytes:
        self._failures += 1
        if self._failures <= MOST_NAMED:
            more = " Further errors are only in the output." * (self._failures == MOST_NAMED)
            log.warning("Line %d fails: %s.%s", line.number, printable(str(error)[:300]), more)
        return failure(line, error)

    def _counts(self) -> tuple[int, int]:
        return self._ledger.count_results(failed=False), self._ledger.count_results(failed=True)
