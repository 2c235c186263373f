"""A plugin for machines without the whole `dev` extra: `pytest -p tests.optional` skips what needs the rest."""

import pytest

OPTIONAL = {"albumentations", "datasets", "kornia", "open_clip", "timm", "tqdm", "transformers", "webdataset"}
OPTIONAL |= {"accelerate", "cv2", "lightning", "markdown_it", "moto", "pandas", "pycocotools", "ray", "werkzeug"}


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skipped_if_missing(report, collector, report.call) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _skipped_if_missing(report, item, call) if report.failed else report


def _skipped_if_missing(report, node, call):
    error = call.excinfo and call.excinfo.value
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__
    if error and error.name in OPTIONAL:
        report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"needs {error.name}")
    return report
