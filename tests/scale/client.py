"""An HTTP client that costs a fraction of what the frontend does, and can leave at any moment."""

import asyncio
import json
import socket
import struct

import httptools


class Connection(asyncio.Protocol):
    """One request at a time. Entering connects, and leaving closes, whatever is under way."""

    def __init__(self, port):
        self._port, self._changed, self._is_lost = port, asyncio.Event(), False
        self._parser = httptools.HttpResponseParser(self)
        self.status, self.pieces, self.is_complete = None, [], False

    async def __aenter__(self):
        await asyncio.get_running_loop().create_connection(lambda: self, "127.0.0.1", self._port)
        return self

    async def __aexit__(self, *_):
        self.transport.close()

    def send(self, path, body, withheld=0):
        """The last `withheld` bytes are never sent."""
        self.status, self.pieces, self.is_complete = None, [], False
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        self.transport.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[: len(data) - withheld])

    def reset(self):
        """Makes the close an abrupt one."""
        self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def post(self, path, body):
        self.send(path, body)
        return await self.reply()

    async def reply(self):
        while not self.is_complete:
            await self._change()
        return b"".join(self.pieces)

    async def begun(self):
        """Until some of the body has come."""
        while not self.pieces:
            await self._change()

    async def _change(self):
        assert not self._is_lost, "the server closed the connection"
        self._changed.clear()
        await self._changed.wait()

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self._is_lost = True
        self._changed.set()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_headers_complete(self):
        self.status = self._parser.get_status_code()

    def on_body(self, piece):
        if not self.pieces:
            self._changed.set()
        self.pieces.append(piece)

    def on_message_complete(self):
        self.is_complete = True
        self._changed.set()


def events_of(body):
    """Of a whole stream, without its comments and its [DONE]."""
    return [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
