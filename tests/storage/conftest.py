import logging
import threading
import uuid

import pytest


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint):
    """Gives the URI of a key in a new bucket on a local server."""
    from preprocessors.files import locate

    bucket = uuid.uuid4().hex
    options = f"scheme=http&region=us-east-1&endpoint_override={s3_endpoint}&allow_bucket_creation=true"

    def uri(key):
        return f"s3://dummy:secret@{bucket}/{key}?{options}"

    locate(uri(""))[0].create_dir(bucket)
    return uri


@pytest.fixture
def store():
    from werkzeug.serving import make_server

    from tests.storage.stores import Store

    server = make_server("127.0.0.1", 0, store := Store(), threaded=True)
    store.endpoint = f"127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield store
    store.released.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def uri(s3, s3_endpoint, store):
    """moto's servers in one process share their buckets."""
    return s3("packed").replace(s3_endpoint, store.endpoint)
