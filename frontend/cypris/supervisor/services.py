"""Turns a command's options into the posts that the supervisor keeps filled."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from cypris.supervisor.addresses import (
    bind_listener,
    default_name,
    from_this_machine,
    named_endpoints,
    with_fixed_ports,
)
from cypris.supervisor.posts import EnginePost, FrontendPost
from cypris.supervisor.shares import Share, divide_machine
from cypris.supervisor.watch import supervise
from cypris_proto.config import (
    EngineConfig,
    HttpConfig,
    LinkConfig,
    LogConfig,
    ModelConfig,
    ParallelConfig,
    ReplicaConfig,
    ServiceConfig,
)
from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint, EngineLaunch, FrontendLaunch, Listens
from cypris_proto.zmq_link import temporary_endpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    engine: tuple[ModelConfig, EngineConfig, ParallelConfig] | None
    http: HttpConfig | None
    link: LinkConfig
    replicas: ReplicaConfig
    service: ServiceConfig
    logs: LogConfig

    def run(self) -> int:
        count = self.replicas.data_parallel_size
        shares = divide_machine(count, self.engine[0], self.engine[2]) if self.engine else []
        with bind_listener(self.http) if self.http else contextlib.nullcontext() as listener:
            endpoints, frontends = self._endpoints(), []
            if self.http and listener:
                listens: Listens = "once all serve" if self.engine else "at once"
                reachable = list(map(from_this_machine, endpoints)) if self.engine else endpoints
                launch = FrontendLaunch(self.logs, self.http, reachable, listener.fileno(), listens)
                frontends = [
                    FrontendPost(launch, listener, self.replicas.max_restarts) for _ in range(self.http.frontends)
                ]
            engines = [self._engine_post(number, endpoints[number], share) for number, share in enumerate(shares)]
            return supervise(
                engines, frontends, self.service.drain_timeout, lambda report: self._announce(report, endpoints)
            )

    def _endpoints(self) -> list[Endpoint]:
        count = self.replicas.data_parallel_size
        if self.engine and self.http and not self.link.engine:
            return [temporary_endpoint() for _ in range(count)]
        endpoints = named_endpoints(self.link, count)
        if not self.engine:
            log.info("Waiting for the engine at %s.", " or ".join(endpoint.address for endpoint in endpoints))
            return endpoints
        if len(endpoints) != count:
            raise StartupError(
                f"--engine has {len(endpoints)} addresses, and --data-parallel-size is {count}: "
                "give one address, or one for each replica"
            )
        return with_fixed_ports(endpoints)

    def _engine_post(self, number: int, endpoint: Endpoint, share: Share) -> EnginePost:
        assert self.engine
        is_alone = self.replicas.data_parallel_size == 1
        name = str(number) if self.http else default_name(endpoint)
        if given := self.service.engine_name:
            name = given if is_alone else f"{given}-{number}"
        name = name.encode(errors="replace").decode()
        launch = EngineLaunch(self.logs, *self.engine, endpoint, name, number, self.replicas.max_restarts)
        return EnginePost("engine" if is_alone else f"engine of replica {number}", launch, share)

    def _announce(self, report: str, endpoints: Sequence[Endpoint]) -> None:
        """On standard output, at any level of logging."""
        if not self.http:
            ready = "The engine is ready. Serve it" if len(endpoints) == 1 else "The engines are ready. Serve them"
            report = f"{ready} with:\n  cypris frontend" + "".join(f" --engine {each.address}" for each in endpoints)
        if self.logs.log_format == "json":
            record = logging.LogRecord(__name__, logging.INFO, __file__, 0, report, None, None)
            report = logging.getLogger().handlers[0].format(record)
        print(report, flush=True)
