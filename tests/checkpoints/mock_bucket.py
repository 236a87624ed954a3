"""A server on loopback that answers as much of Cloud Storage's JSON API as TensorStore uses."""

import functools
import http.server
import json
import os
import threading
import urllib.parse
import zlib


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # One packet for each answer, or each would wait for a delayed acknowledgement.

    def answer(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def serve(self):
        url, files = urllib.parse.urlsplit(self.path), self.server.files
        query = dict(urllib.parse.parse_qsl(url.query))
        name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        action = self.command if name else "LIST"
        if status := self.server.refused.get(action):
            return self.answer(status, {"error": {"code": status, "message": "Refused."}})
        if action == "LIST":
            first, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
            items = [self.described(x) for x in sorted(files) if first <= x < end]
            return self.answer(200, {"items": items})
        if query.get("ifGenerationMatch", self.generation(name)) != self.generation(name):
            return self.answer(412)
        if action == "POST":
            files[name] = body
        if name not in files:
            return self.answer(404, {"error": {"code": 404}})
        if action == "DELETE":
            del files[name]
            return self.answer(204)
        if query.get("alt") != "media":
            return self.answer(200, self.described(name))
        data, headers = files[name], {"x-goog-generation": self.generation(name)}
        if "Range" not in self.headers:
            return self.answer(200, data, headers)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.answer(206, data[first : last + 1], headers)

    def described(self, name):
        size = len(self.server.files[name])
        return {"name": name, "size": str(size), "generation": self.generation(name)}

    def generation(self, name):
        data = self.server.files.get(name)
        return "0" if data is None else str(1 + zlib.crc32(data))

    def log_message(self, *_):
        pass

    do_GET = do_POST = do_DELETE = serve


@functools.cache
def _server():
    """TensorStore reads these variables once, so one server has to last for the whole process."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["TENSORSTORE_GCS_HTTP_URL"] = f"http://127.0.0.1:{server.server_port}"
    os.environ["TENSORSTORE_GCS_HTTP_VERSION"] = "v1"
    os.environ["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "mock"  # so that it looks for no credentials
    return server


def emptied():
    """The server behind every gs:// URL. It has `files`, and a status for each `refused` action."""
    server = _server()
    server.files, server.refused = {}, {}
    return server
