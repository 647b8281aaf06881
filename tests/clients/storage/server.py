"""moto's S3 server on loopback. It logs each request, and fails those that the file `fault` describes."""

import json
import re
import sys
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

FOLDER = Path(sys.argv[1])
STORE = DomainDispatcherApplication(create_backend_app)


def serve(environ, start_response):
    request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
    with (FOLDER / "requests").open("a") as log:
        print(json.dumps([request, environ.get("HTTP_RANGE"), environ.get("HTTP_X_AMZ_COPY_SOURCE")]), file=log)
    if (FOLDER / "fault").exists() and re.search((FOLDER / "fault").read_text(), request):
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response("403 Forbidden", [("Content-Type", "application/xml")])
        return [b"<Error><Code>AccessDenied</Code><Message>The quota is used up</Message></Error>"]
    return STORE(environ, start_response)


server = make_server("127.0.0.1", 0, serve, threaded=True)
print(server.port, flush=True)
server.serve_forever()
