"""Images as clients send them, and a host on loopback that serves them."""

import base64
import contextlib
import io

from aiohttp import web


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def is_text(part):
    return isinstance(part, str)


def chat_parts(*parts, **options):
    """Of strings and images, as are the next two."""
    return [
        {"type": "text", "text": part}
        if is_text(part)
        else {"type": "image_url", "image_url": {"url": data_url(part), **options}}
        for part in parts
    ]


def message_blocks(*parts):
    source = {"type": "base64", "media_type": "image/png"}
    return [
        {"type": "text", "text": part}
        if is_text(part)
        else {"type": "image", "source": source | {"data": in_base64(part)}}
        for part in parts
    ]


def response_parts(*parts):
    return [
        {"type": "input_text", "text": part}
        if is_text(part)
        else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        for part in parts
    ]


@contextlib.asynccontextmanager
async def mock_host(handler):
    """Gives its port."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
