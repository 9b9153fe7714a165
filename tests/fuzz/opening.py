"""Goes as far as a worker does before it allocates."""

import msgspec

from tests.support.loaded import describe, open_loader


def resent(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=type(message))


def opens(source):
    loader = open_loader(source)
    return bool(resent(describe(loader)) and resent(loader.text()))
