"""Django under ASGI, for a site whose every view is synchronous.

Django's own handler starts a thread for each request and enters it once for each middleware and signal, which
costs more than most views do. This one makes a single trip to a pool.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

from django.core import signals
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler, get_script_prefix
from django.db import close_old_connections
from django.http import HttpResponseBase
from django.urls import set_script_prefix

# They start only when needed. Some views wait for an agent's answer.
MOST_THREADS = 64


class PooledHandler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._pool = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="view")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        with suppress(RequestAborted), await self.read_body(receive) as body:
            # After the body, all that can come is word that the client has left.
            loop, left = asyncio.get_running_loop(), asyncio.create_task(receive())
            try:
                response = await loop.run_in_executor(self._pool, self._respond, scope, body, left)
                if response.streaming:
                    await self._stream(response, send, left)
                else:
                    await self.send_response(response, send)
            finally:
                left.cancel()

    def _respond(self, scope: Any, body: IO[bytes], left: asyncio.Task[Any]) -> HttpResponseBase:
        if left.done():  # while it waited for a thread
            raise RequestAborted
        set_script_prefix(get_script_prefix(scope))
        signals.request_started.send(sender=type(self), scope=scope)
        request, refusal = self.create_request(scope, body)
        response = self.get_response(request) if request else refusal
        assert response is not None
        if response.streaming:
            close_old_connections()  # another thread will close the response
        else:
            response.close()
        return response

    async def _stream(self, response: HttpResponseBase, send: Any, left: asyncio.Task[Any]) -> None:
        """Until it ends or its reader leaves."""
        sending = asyncio.create_task(self.send_response(response, send))
        try:
            await asyncio.wait([sending, left], return_when=asyncio.FIRST_COMPLETED)
        finally:
            sending.cancel()
            (sent,) = await asyncio.gather(sending, return_exceptions=True)
            await asyncio.get_running_loop().run_in_executor(self._pool, response.close)
        if isinstance(sent, Exception):
            raise sent
