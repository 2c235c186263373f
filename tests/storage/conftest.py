import logging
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
def s3(s3_endpoint, monkeypatch):
    """Gives the URI of a key in a new bucket on a local server."""
    from preprocessors.files import locate

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bucket = uuid.uuid4().hex
    options = f"scheme=http&region=us-east-1&endpoint_override={s3_endpoint}&allow_bucket_creation=true"

    def uri(key):
        return f"s3://dummy:secret@{bucket}/{key}?{options}"

    locate(uri(""))[0].create_dir(bucket)
    return uri
