"""`cypris chat` and `cypris complete`."""

import argparse
import io
import signal
import sys
from typing import Any

from cypris.cli.flags import read_group
from cypris.cli.parsing import parse
from cypris_proto.config import ChatConfig, ClientConfig
from cypris_proto.errors import StartupError

COMPLETION_TOKENS = 256


def chat(parser: argparse.ArgumentParser, words: list[str]) -> int:
    arguments = parse(parser, words, [ClientConfig, ChatConfig])
    return _talk(read_group(arguments, ClientConfig), read_group(arguments, ChatConfig))


def complete(parser: argparse.ArgumentParser, words: list[str]) -> int:
    return _talk(read_group(parse(parser, words, [ClientConfig]), ClientConfig), None)


def _talk(options: ClientConfig, chat: ChatConfig | None) -> int:
    from cypris.terminal.escapes import printable
    from cypris.terminal.remote import Remote, RemoteError
    from cypris.terminal.session import Chat, Completer, converse, piped_turns

    _prepare_streams()
    try:
        remote = Remote(options.url, options.api_key)
        fields = _fields(options, remote.model_names(), None if chat else COMPLETION_TOKENS)
        client = Chat(remote, fields, chat.system_prompt) if chat else Completer(remote, fields)
        if options.quick is not None:
            client.answer(sys.stdin.read() if options.quick == "-" else options.quick)
        elif sys.stdin.isatty():
            converse(client)
        else:
            for turn in piped_turns():
                client.answer(turn)
    except RemoteError as error:
        raise StartupError(printable(str(error))) from None
    except UnicodeDecodeError as error:
        raise StartupError(f"the input is not UTF-8: {error}") from None
    except BrokenPipeError:  # Whoever read the output has enough. End as other programs do then.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
    return 0


def _fields(options: ClientConfig, served: list[str], max_tokens: int | None) -> dict[str, Any]:
    if not (model := options.model_name or next(iter(served), None)):
        raise StartupError("the server lists no model: name one with --model-name")
    fields = {"model": model, "max_tokens": options.max_tokens or max_tokens, "temperature": options.temperature}
    return {name: value for name, value in fields.items() if value is not None}


def _prepare_streams() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
