"""A request that the watchdog answers itself, and that never reaches the engine."""

from .exchange import Exchange
from .http.messages import own_head


class OwnRouteExchange(Exchange):
    def start(self) -> None:
        status, body = self._context.own_routes[self.request.path](self.request.body or b"")
        head = own_head(status, len(body), to_head=self.response.writer.to_head)
        self.decide_keep_alive()
        self.response.start_body(head, body)
        self.end(head)
