"""uvicorn's HTTP protocol, with limits on header size and slow clients."""

import asyncio
import time
from collections.abc import Callable

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from demur_service.limits import MAX_HEADER_BYTES

# The minimum average transfer rate of a request, beyond its initial timeout.
_MIN_BYTES_PER_S = 1024


class HttpProtocol(HttpToolsProtocol):
    """One HTTP connection.

    It adds what uvicorn lacks: limits on a request's header size and duration, a disconnection
    future, and the body of a request that offers a protocol upgrade.
    """

    on_closed: Callable[[], None] | None = None
    _head_bytes = 0
    _in_body = False
    _credited_until = 0.0  # The time up to which the received bytes meet the minimum rate.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Copied into the `state` of every request.
        self.app_state = {"disconnected": self.loop.create_future()}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state["disconnected"].set_result(None)
        if self.on_closed:
            self.on_closed()

    def data_received(self, data: bytes | memoryview) -> None:
        if self._credited_until:
            credited_until = self._credited_until + len(data) / _MIN_BYTES_PER_S
            self._credited_until = min(credited_until, time.monotonic())
        if not self._in_body:
            self._head_bytes += len(data)
        self._unset_keepalive_if_required()
        self._parse_data(data)
        if self._head_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is over {MAX_HEADER_BYTES} bytes.")

    def _parse_data(self, data: bytes | memoryview) -> None:
        """Ignore an offered upgrade, such as `Upgrade: h2c`, as RFC 9110 section 7.8 allows.

        llhttp stops at the end of such a head, so a new parser reads the head again without it.
        """
        while self.parser is not None:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self.send_400_response("CONNECT is not supported.")
                    return
                data = self._build_head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn.
                continue
            return

    def _build_head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)
        fields = (b"%s: %s" % field for field in self.headers if field[0] != b"upgrade")
        return b"\r\n".join([request_line, *fields, b"", b""])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = 0
        self._in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._in_body = False
        self._credited_until = 0.0
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()  # A paused transport would not notice a disconnection.

    def abort_if_stalled(self, timeout_s: float) -> None:
        """Abort the connection if the client is `timeout_s` behind the minimum transfer rate.

        Call it about once a second. Time in which the client waits for the server does not count.
        """
        is_responding = self.cycle is not None and not self.cycle.response_complete
        is_waiting_for_server = is_responding and (not self._in_body or self.flow.read_paused)
        is_between_requests = self.timeout_keep_alive_task is not None
        if (is_waiting_for_server and not self.flow.write_paused) or is_between_requests:
            self._credited_until = 0.0
        elif not self._credited_until:
            self._credited_until = time.monotonic()
        elif time.monotonic() - self._credited_until > timeout_s:
            self.transport.abort()
