"""A server on loopback that answers as other providers do, and passes all else on to a real S3 server."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import HOST


@contextmanager
def in_front_of(server, monkeypatch, answer):
    """`answer(method, path, size)` gives a status and an S3 error code, or None to pass the request on."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if own := answer(self.command, self.path, len(body)):
                status, headers = own[0], []
                data = f"<Error><Code>{own[1]}</Code></Error>".encode() if own[1] else b""
            else:
                with closing(HTTPConnection(HOST, server.port)) as behind:
                    sent = {name: value for name, value in self.headers.items() if name != "Expect"}
                    behind.request(self.command, self.path, body, sent)
                    reply = behind.getresponse()
                    status, headers, data = reply.status, reply.getheaders(), reply.read()
            self.send_response(status)
            for name, value in headers:
                if name.lower() == "etag":
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_POST = do_DELETE = serve

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as front:
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{front.server_port}")
        try:
            yield
        finally:
            front.shutdown()
