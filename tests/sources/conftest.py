from tests.storage.conftest import s3, s3_endpoint  # noqa: F401  (fixtures)
