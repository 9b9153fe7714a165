"""How clients reach the frontends, and how those reach the engine."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from cypris_proto.config.fields import Options, RankCount, Text, option
from cypris_proto.errors import StartupError

TokensAsIds = Annotated[bool, option("In logprobs, write each token as token_id:ID.")]
ResponseRole = Annotated[Text, option("The role of chat replies.")]
MediaDomains = Annotated[
    tuple[Text, ...],
    option("Fetch images from these hosts: names, *.names, addresses, or * for all public ones. Default: from none."),
]

Replicas = Annotated[
    RankCount,
    option("Replicas of the engine, each on GPUs or cores of its own. One --engine address stands for all.", "-dp"),
]

_HOST = re.compile(r"\*|(\*\.)?[\w-][\w.-]*|\[?[\da-f]*:[\da-f]*:[\da-f:.]*\]?", re.IGNORECASE)


def check_media_domains(hosts: tuple[str, ...]) -> None:
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise StartupError(
                "--allowed-media-domains takes hosts with no scheme, port or path, one to a word, "
                f"such as example.com or *.example.com, and not {host!r}"
            )


class MediaConfig(Options, frozen=True, kw_only=True):
    """Only for LLM"""

    allowed_media_domains: MediaDomains = ()

    def __post_init__(self) -> None:
        check_media_domains(self.allowed_media_domains)


class HttpConfig(Options, frozen=True, kw_only=True):
    """HTTP"""

    host: Annotated[Text, option("The address to listen on. 0.0.0.0 serves other machines.")] = "127.0.0.1"
    port: Annotated[Annotated[int, Meta(ge=0, le=65535)], option("The port. 0 picks a free one.")] = 2242
    frontends: Annotated[Annotated[int, Meta(ge=1, le=256)], option("Frontend processes that share the port.")] = 1
    api_keys: Annotated[
        tuple[Text, ...],
        option(
            "Require one of these keys.",
            "--api-key",
            env=("CYPRIS_API_KEY", "APHRODITE_API_KEY"),
            env_wins=True,
        ),
    ] = ()
    admin_key: Annotated[
        Text | None,
        option(
            "Turns the admin routes on, which need it. It is also an API key.",
            env=("APHRODITE_ADMIN_KEY",),
            env_wins=True,
        ),
    ] = None
    allowed_origins: Annotated[tuple[Text, ...], option("Origins that browsers may call from.")] = ("*",)
    allowed_methods: Annotated[tuple[Text, ...], option("Methods that they may use.")] = ("*",)
    allowed_headers: Annotated[tuple[Text, ...], option("Headers that they may send.")] = ("*",)
    allow_credentials: Annotated[bool, option("Let them send cookies and other credentials.")] = False
    ssl_keyfile: Annotated[Text | None, option("The TLS private key.")] = None
    ssl_certfile: Annotated[Text | None, option("The TLS certificate. With it the server speaks HTTPS.")] = None
    ssl_ca_certs: Annotated[Text | None, option("The authorities that clients' certificates must come from.")] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], option("A client's certificate is not asked for (0), optional (1) or required (2).")
    ] = 0
    root_path: Annotated[str, option("The path prefix of a proxy in front, which may strip it or not.")] = ""
    allowed_media_domains: MediaDomains = ()
    response_role: ResponseRole = "assistant"
    return_tokens_as_token_ids: TokensAsIds = False
    recovery_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=10**6)],
        option("Seconds that open requests wait for a crashed engine to come back."),
    ] = 600
    disable_log_requests: Annotated[bool, option("Do not log a line per finished request.")] = False

    def __post_init__(self) -> None:
        check_media_domains(self.allowed_media_domains)
        if self.ssl_cert_reqs and not (self.ssl_certfile and self.ssl_ca_certs):
            raise StartupError("--ssl-cert-reqs needs --ssl-certfile and --ssl-ca-certs")


class LinkConfig(Options, frozen=True, kw_only=True):
    """Link between frontends and engine"""

    engine: Annotated[
        tuple[Text, ...],
        option(
            "The engine's address: ipc://PATH or tcp://HOST:PORT. For replicas, repeat the flag or use commas. "
            "Default: a socket in a private folder.",
            repeats=True,
        ),
    ] = ()
    engine_key: Annotated[
        Annotated[str, Meta(min_length=16)] | None,
        option("A shared secret of 16 or more characters. It authenticates and encrypts tcp://, which needs it."),
    ] = None

    @property
    def addresses(self) -> list[str]:
        """A comma parts them only before a scheme, since a path may have one."""
        return [address for given in self.engine for address in re.split(r",\s*(?=\w+://)", given)]


class ReplicaConfig(Options, frozen=True, kw_only=True):
    """Replicas and restarts"""

    data_parallel_size: Replicas = 1
    max_restarts: Annotated[
        Annotated[int, Meta(ge=0, le=10**6)],
        option("How often in a row a process that dies is started again. With 0, any death stops all."),
    ] = 5


class ServiceConfig(Options, frozen=True, kw_only=True):
    """Running as a service"""

    drain_timeout: Annotated[
        Annotated[float, Meta(ge=0, le=10**6)], option("Seconds that open requests get to finish after SIGTERM.")
    ] = 30
    engine_name: Annotated[
        Annotated[str, Meta(min_length=1, max_length=200)] | None,
        option(
            "What the metrics of replicas call this engine. Default: its number under cypris run, and otherwise "
            "its host's name with its port or socket."
        ),
    ] = None
