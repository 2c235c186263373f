"""An object store that can be made to fail."""

import itertools
import threading

from moto.server import DomainDispatcherApplication, create_backend_app

from preprocessors import files


def upload(folder, uri):
    system, inner = files.locate(uri)
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        with system.open_output_stream(f"{inner}/{path.relative_to(folder)}") as file:
            file.write(path.read_bytes())
    return uri


class Store:
    """moto's S3, with `fault(method, path, respond)` before each request. That may answer in its place."""

    def __init__(self):
        self.app, self.released = DomainDispatcherApplication(create_backend_app), threading.Event()
        self.mend()

    def mend(self):
        self.fault = lambda *_: None

    def __call__(self, environ, respond):
        if "Credential=dummy/" not in environ.get("HTTP_AUTHORIZATION", ""):  # moto itself lets anyone in
            return denied(respond)
        return self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"], respond) or self.app(environ, respond)

    def spoil(self, methods, name, how, times=None):
        count = itertools.count()

        def fault(method, path, respond):
            if method in methods and name in path and (times is None or next(count) < times):
                return how(respond)

        self.fault = fault

    def stall(self, respond):
        self.released.wait(100)
        return busy(respond)


def refusal(status, code):
    def answer(respond):
        respond(status, [("Content-Type", "application/xml"), ("Connection", "close")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    return answer


busy, denied = refusal("503 Slow Down", "SlowDown"), refusal("403 Forbidden", "AccessDenied")
