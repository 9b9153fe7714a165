"""A frontend's open requests. Each is at an engine, is paused, or waits for an engine to take it."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from cypris.errors import ApiError, EngineDownError
from cypris.replicas import routing
from cypris.replicas.flight import SUSPECT_STRIKES, Flight, Party
from cypris.replicas.killers import Killers, verdict
from cypris.replicas.marks import NO_MARKS, marks_of
from cypris.replicas.offer import Offer
from cypris.replicas.replica import Shift, version_of
from cypris_proto.engine_messages import Abort, Output, TokenRequest

MOST_STRIKES = 10
PATIENCE_SECONDS = 120.0  # How long a suspect waits for the engine that it was last on, before another may try it.
ADAPTER_GONE = "the adapter was unloaded or replaced, and no engine has it any more"

AbortReason = Literal["abort", "stop", "later"]

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, offer: Offer, recovery_seconds: float) -> None:
        self._offer, self._recovery_seconds = offer, recovery_seconds
        self.ids = itertools.count()
        self.open: dict[int, Flight] = {}  # By request id.
        self.stranded: dict[Flight, float] = {}  # Since when each has had no engine, or a silent one.
        self.usual_seconds = 0.0  # Of the latest requests, from submission to the end.
        self._killers = Killers()

    def submit(self, party: Party, spec: TokenRequest) -> None:
        if (flight := Flight(party, spec)) in self._killers:
            raise verdict()
        self.open[spec.id] = party.flights[spec.id] = flight
        if not party.is_paused:
            self._dispatch([flight])

    def deliver(self, shift: Shift, outputs: list[Output]) -> None:
        flights = shift.flights
        for output in outputs:
            if flight := flights.get(output.id):
                if output.finish:
                    del flights[output.id]
                    self._forget(flight)
                    self.usual_seconds += (time.monotonic() - flight.began - self.usual_seconds) / 16
                flight.take(output)
                flight.party.receive(output)

    def abort(self, ids: Iterable[int], reason: AbortReason) -> None:
        flights = [flight for request_id in ids if (flight := self.open.get(request_id))]
        self._withdraw(flights, reason)
        for flight in flights:
            self._forget(flight)

    def pause(self, party: Party) -> None:
        party.is_paused = True
        self._withdraw(party.flights.values(), "later")
        for flight in party.flights.values():
            self.stranded.pop(flight, None)

    def resume(self, party: Party) -> None:
        party.is_paused = False
        self._dispatch(list(party.flights.values()))

    def doubt(self, shift: Shift) -> None:
        """It is silent. Its requests move if they can, and else stay, so that a false alarm costs nothing."""
        self.stranded = dict.fromkeys(shift.flights.values(), time.monotonic()) | self.stranded

    def lose(self, shift: Shift, cause: str, *, crashed: bool) -> None:
        """Its requests wait for the next `settle`."""
        flights, tried = list(shift.flights.values()), shift.on_trial
        self.doubt(shift)
        self._withdraw(flights, "later")
        for flight in flights if crashed else ():
            is_guilty = flight.attempt == tried and flight.is_suspect
            flight.strike()
            if is_guilty:
                log.warning("A request with %d prompt tokens has crashed the engine alone.", flight.spec.prompt_len)
                self._killers.add(flight)
                self._fail(flight, verdict())
            elif flight.strikes >= MOST_STRIKES:
                self._fail(flight, EngineDownError(f"{cause}, and the request has now lost {MOST_STRIKES} engines"))

    def settle(self) -> None:
        """Finds engines for those that wait, and fails those that have waited too long."""
        now, seconds = time.monotonic(), self._recovery_seconds
        for flight, since in list(self.stranded.items()):
            if flight in self.stranded:
                self._place(flight, now - since)
            if flight in self.stranded and now - since >= seconds:
                self._fail(flight, EngineDownError(self._offer.overdue()))

    def fail_all(self, reason: str) -> None:
        for flight in list(self.open.values()):
            self._fail(flight, EngineDownError(reason))

    def _dispatch(self, flights: list[Flight]) -> None:
        """Each counts as stranded until it is sent, which as a rule is at once."""
        for flight in flights:
            if flight.spec.id in self.open:
                self.stranded[flight] = time.monotonic()
                self._place(flight, 0)

    def _place(self, flight: Flight, waited: float) -> None:
        if flight.shift and not flight.shift.replica.is_silent:
            del self.stranded[flight]
            return
        shifts = self._offer.usable
        if adapter := flight.party.model.adapter:
            shifts = [shift for shift in shifts if version_of(adapter) in shift.adapter_ids]
            if not (shifts or flight.shift or self._offer.expects(adapter)):
                self._fail(flight, ApiError(400, ADAPTER_GONE))
                return
        if self._is_confined(flight, shifts, waited):
            shifts = [shift for shift in shifts if shift.replica is flight.last_replica]
        if not shifts:
            return
        if flight.shift:  # Which is silent.
            self._withdraw([flight], "later")
            flight.strike()
        self._send(flight, *self._route(flight, shifts))

    def _is_confined(self, flight: Flight, shifts: list[Shift], waited: float) -> bool:
        """A suspect stays with the replica that it was last on, so as not to take down one after another."""
        if not (last := flight.last_replica) or flight.strikes + bool(flight.shift) < SUSPECT_STRIKES:
            return False
        is_patient = waited < min(PATIENCE_SECONDS, self._recovery_seconds / 2)
        return last.shift in shifts or (is_patient and (last.shift is not None or last.is_awaited))

    def _route(self, flight: Flight, shifts: list[Shift]) -> tuple[Shift, list[int]]:
        """Where it goes, and the marks that it leaves there."""
        party, spec, adapter = flight.party, flight.spec, flight.party.model.adapter
        if not self._offer.has_several:
            party.home = shifts[0]
            return party.home, []
        if spec.part == "later" and (home := party.series_homes.get(spec.series)):
            marks = NO_MARKS
        elif party.last_prompt and party.last_prompt[0] == spec.tokens:
            home, marks = party.home, party.last_prompt[1]
        else:
            home, marks = None, marks_of(spec, adapter.description.digest if adapter else "")
            party.last_prompt = spec.tokens, marks
        party.home = shift = routing.choose(shifts, flight, marks, home)
        if spec.part:
            party.series_homes[spec.series] = shift
        return shift, [] if shift is home else marks.left

    def _send(self, flight: Flight, shift: Shift, marks: list[int]) -> None:
        spec = flight.next_attempt(next(self.ids) if flight.last_replica else flight.spec.id, shift.welcome)
        if not spec:
            context = shift.welcome.max_model_len
            self._fail(flight, EngineDownError(f"the engine that took over has a context of only {context} tokens"))
            return
        if adapter := flight.party.model.adapter:
            spec.adapter = shift.adapter_ids[version_of(adapter)]
        for use in spec.images:
            self._offer.lend_image(use.digest, shift)
        spec.marks, flight.shift, flight.last_replica = marks, shift, shift.replica
        del self.stranded[flight]
        shift.submit(spec, flight)

    def _withdraw(self, flights: Iterable[Flight], reason: AbortReason) -> None:
        attempts: defaultdict[Shift, list[int]] = defaultdict(list)
        for flight in flights:
            if shift := flight.shift:
                attempts[shift].append(flight.attempt)
                del shift.flights[flight.attempt]
                flight.shift = None
        for shift, ids in attempts.items():
            shift.link.send(Abort(ids, reason))

    def _fail(self, flight: Flight, error: ApiError) -> None:
        if flight.spec.id in self.open:
            self.abort(list(flight.party.flights), "abort")
            flight.party.fail(error)

    def _forget(self, flight: Flight) -> None:
        del self.open[flight.spec.id], flight.party.flights[flight.spec.id]
        self.stranded.pop(flight, None)
