"""A frontend in this process, whose engine is played by the test over a real socket."""

import asyncio
import contextlib
import json

import msgspec
import zmq.asyncio
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cypris.engine_client import EngineClient
from cypris.http.app import build_app
from cypris_proto import engine_messages as messages
from cypris_proto.config import HttpConfig
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.sampling import TokenScore
from cypris_proto.zmq_link import remove_temporary_folder, temporary_endpoint
from cypris_workers.random_checkpoint.tokenizer import CONTROL_TOKENS, make_tokens
from tests.support.scripted import TEMPLATE

FAULT = -1  # In a script: the engine fails there.


def byte_text(template=TEMPLATE, added=(), end="</s>", shift=0):
    """A token for each byte. With a `shift`, they have other ids."""
    tokens = make_tokens(258)
    tokens[2:] = tokens[2 + shift :] + tokens[2 : 2 + shift]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROL_TOKENS, *added])
    files = TokenizerFiles(tokenizer.to_str().encode(), {"bos_token": "<s>", "eos_token": end}, None, template)
    return TextInterface(tokenizer.get_vocab_size(), files, [tokenizer.token_to_id(end)], {})


def encode(text, string):
    return Tokenizer.from_buffer(text.tokenizer.definition).encode(string).ids


class Frontend:
    """Its engine says `script`, `per_output` tokens at a time, and `instead` of a token that is banned."""

    def __init__(self, client, router, peer):
        self.client, self._router, self._peer = client, router, peer
        self._app = build_app(client, HttpConfig())
        self.script, self.per_output, self.instead = [], 1, None
        self.submitted, self.changes, self._stored = asyncio.Queue(), asyncio.Queue(), {}
        self.held, self.holds = {}, 0  # The images by digest, and how many have ever come.

    async def tell(self, *news):
        """Returns when the frontend has read them."""
        for message in news:
            self.send(message)
        await self.client.welcomed.wait()
        await self.client.metrics()

    def send(self, message):
        self._router.send_multipart([self._peer, msgspec.msgpack.encode(message)])

    async def call(self, path, body=None, method=None):
        """The status, and the body, which is parsed unless it is a stream."""
        path, _, query = path.partition("?")
        scope = {"type": "http", "method": method or ("GET" if body is None else "POST"), "path": path}
        scope |= {"root_path": "", "query_string": query.encode(), "headers": []}
        incoming, sent = asyncio.Queue(), []
        self.hang_up = lambda: incoming.put_nowait({"type": "http.disconnect"})  # As the latest call's client.
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            sent.append(message)

        await self._app(scope, incoming.get, send)
        if not sent:
            return None, None
        text = b"".join(message["body"] for message in sent[1:]).decode()
        return sent[0]["status"], json.loads(text) if text.startswith("{") else text

    async def keep_beating(self):
        while True:
            await asyncio.sleep(messages.STATUS_SECONDS)
            self.send(messages.Outputs([]))

    async def answer(self):
        while True:
            match msgspec.msgpack.decode((await self._router.recv_multipart())[1], type=messages.ToEngine):
                case messages.Submit(request):
                    assert all(self.held[use.digest].features == use.features for use in request.images)
                    self.submitted.put_nowait(request)
                    self.play(request)
                case messages.HoldImage(image):
                    assert image.digest not in self.held
                    self.held[image.digest], self.holds = image, self.holds + 1
                case messages.ReleaseImage(digest):
                    del self.held[digest]
                case messages.Admin() as admin:
                    self.changes.put_nowait(admin)
                case messages.MetricsQuery():
                    self.send(messages.Reply(b"up 1\n"))
                case messages.StorePut() as put:
                    self._stored[put.key, "answer"], self._stored[put.key, "history"] = (
                        put.answer,
                        put.question + put.answer,
                    )
                    self.send(messages.Reply(b"1"))
                case messages.StoreQuery(key, part):
                    self.send(messages.Reply(self._stored.get((key, part), b"")))

    def play(self, request):
        """If the script ends before the request does, that stays open."""
        done, tokens, finish = len(request.tokens) - request.prompt_len, [], None
        for position, token in enumerate(self.script[done:], done):
            if finish := token == FAULT and "error":
                break
            bans = [ban for ban in request.sampling.bans if ban.start <= position < ban.end and not ban.after]
            tokens.append(self.instead if any(token in ban.tokens for ban in bans) else token)
            if (
                finish := "stop"
                if tokens[-1] in request.stop_tokens
                else position + 1 == request.max_tokens and "length"
            ):
                break
        for start in range(0, len(tokens) or bool(finish), self.per_output):
            output = messages.Output(request.id, tokens[start : start + self.per_output])
            if (top := request.sampling.logprobs) is not None:
                logprobs = [-(1 + request.sampling.seed % 7) / 8 - token / 512 for token in output.tokens]
                output.scores = [
                    TokenScore(logprob, [token, 2, 3, 4, 5][:top], [logprob, -7.0, -8.0, -9.0, -9.5][:top], 1)
                    for token, logprob in zip(output.tokens, logprobs, strict=True)
                ]
            if finish and start + self.per_output >= len(tokens):
                output.finish, output.error = finish, "the model failed" if finish == "error" else None
            self.send(messages.Outputs([output]))


@contextlib.asynccontextmanager
async def frontend(greeting, media_domains=()):
    endpoint, context = temporary_endpoint(), zmq.asyncio.Context()
    client, router = EngineClient([endpoint], media_domains), context.socket(zmq.ROUTER)
    router.bind(endpoint.address)
    tasks = [asyncio.create_task(client.run())]
    try:
        async with asyncio.timeout(120):
            rig = Frontend(client, router, (await router.recv_multipart())[0])
            tasks.append(asyncio.create_task(rig.answer()))
            tasks.append(asyncio.create_task(rig.keep_beating()))
            await rig.tell(messages.Identity("0", "0123abcd"), greeting)
            yield rig
    finally:
        client.drop("the test is over")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        client.close()
        context.destroy(linger=0)
        remove_temporary_folder(endpoint)
