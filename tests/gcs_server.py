"""A stand-in for Cloud Storage on loopback: `python gcs_server.py FOLDER` prints its port.

It needs a process of its own, because pyarrow's client holds the GIL during some requests.
"""

import http.server
import json
import sys
import urllib.parse
from pathlib import Path


class GcsHandler(http.server.BaseHTTPRequestHandler):
    """The part of Cloud Storage's JSON API that reading uses. Its first download fails."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query, objects = dict(urllib.parse.parse_qsl(url.query)), self.server.objects
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        described = {
            key: {"bucket": "bucket", "name": key, "size": str(len(data)), "generation": "1"}
            for key, data in objects.items()
        }
        if not name:
            items = [v for key, v in described.items() if key.startswith(query.get("prefix", ""))]
            self.reply(200, json.dumps({"items": items}).encode())
        elif name not in objects:
            self.reply(404, b"{}")
        elif query.get("alt") != "media":
            self.reply(200, json.dumps(described[name]).encode())
        elif not self.server.failed:
            self.server.failed = True
            self.reply(503, b"{}")
        else:
            first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            self.reply(200, objects[name][int(first) : int(last) + 1 if last else None])

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), GcsHandler)
    files = [path for path in folder.rglob("*") if path.is_file()]
    server.objects = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    server.failed = False
    print(server.server_port, flush=True)
    server.serve_forever()
