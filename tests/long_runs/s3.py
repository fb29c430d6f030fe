"""moto's S3 server on loopback, which can be told to refuse or to stall requests."""

import logging
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Server:
    """``rule`` sees each request's method and path, and may return a status to answer with."""

    def __init__(self):
        self.rule, self._moto = (
            lambda method, path: None,
            DomainDispatcherApplication(lambda _: create_backend_app("s3")),
        )
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _answer(self, request, respond):
        if status := self.rule(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return [b""]
        return self._moto(request, respond)

    def close(self):
        self._server.shutdown()
