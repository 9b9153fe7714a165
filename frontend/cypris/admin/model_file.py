"""Reads the options of a model that an admin loads. They are those of a --config file, and take the same path."""

import argparse
import contextlib
import email
from email.policy import Compat32

import msgspec

from cypris.cli.config_file import ConfigFile
from cypris.cli.engine_options import ENGINE_GROUPS, read_engine_options
from cypris.cli.flags import FileValue, flags_of
from cypris.cli.legacy import FOREIGN
from cypris.cli.parsing import run_flags
from cypris.cli.yaml_tree import MOST_BYTES
from cypris.errors import ApiError, BadRequestError
from cypris_proto.engine_messages import LoadModel
from cypris_proto.errors import StartupError
from cypris_proto.launch import LASTING_OPTIONS
from cypris_proto.text_files import decode_text

FORM_FIELDS = ("config_file", "request")  # The later one's keys win.
LONGEST_HEADER = 2048


class _ShortHeaders(Compat32):
    """The time that a header's parameters take grows with the square of its length."""

    def header_source_parse(self, sourcelines: list[str]) -> tuple[str, str]:
        if sum(map(len, sourcelines)) > LONGEST_HEADER:
            raise ValueError("a header is too long")
        return super().header_source_parse(sourcelines)


def read_upload(content_type: str, body: bytes) -> tuple[LoadModel, str]:
    """Also returns a sentence on the options that are the server's, if the upload has any."""
    if len(body) > MOST_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MOST_BYTES} bytes")
    files = _form_files(content_type, body) if content_type.lower().startswith("multipart/") else {"the body": body}
    places = {flag.field for group in ENGINE_GROUPS for flag in flags_of(group)} | {flag.spelling for flag in FOREIGN}
    values: dict[str, FileValue] = {}
    try:
        for name, data in files.items():
            values |= ConfigFile(name, _as_yaml(decode_text(data, name)), run_flags()).values
        if "model" not in values:
            raise BadRequestError("model", "it is required")
        ignored = [place for place in values if place not in places or place in LASTING_OPTIONS]
        arguments = dict.fromkeys(places) | {place: value for place, value in values.items() if place not in ignored}
        change = LoadModel(*read_engine_options(argparse.Namespace(**arguments), environment=False))
        msgspec.msgpack.encode(change)  # JSON's whole numbers may be too large for the link.
    except (StartupError, OverflowError) as error:
        raise BadRequestError(None, str(error)) from None
    return change, f" Ignored {', '.join(ignored)}: only the server's start sets these." if ignored else ""


def _form_files(content_type: str, body: bytes) -> dict[str, bytes]:
    whole = f"Content-Type: {content_type}\r\n\r\n".encode("latin-1") + body
    try:
        form = email.message_from_bytes(whole, policy=_ShortHeaders())
        parts = {part.get_param("name", header="content-disposition"): part for part in form.walk()}
        contents = {name: parts[name].get_payload(decode=True) for name in FORM_FIELDS if name in parts}
    except Exception:  # The library fails in many ways on malformed parameters.
        form = None
    if form is None or form.defects:
        raise BadRequestError(None, "the body is not a whole multipart form, with the boundary of its Content-Type")
    if not (files := {name: data for name, data in contents.items() if isinstance(data, bytes)}):
        raise BadRequestError("config_file", "it is required")
    return files


def _as_yaml(text: str) -> str:
    """JSON is YAML, but for the way it escapes characters such as emoji."""
    if "\\ud" in text.lower():
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.encode(msgspec.json.decode(text)).decode()
    return text
