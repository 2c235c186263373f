import re
from types import SimpleNamespace

import pytest

from preprocessors.cli import main


@pytest.fixture
def tvprep(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        err = re.sub(r"tvprep: compiling kernels.*\n", "", err)  # whichever test first meets a cold cache gets this
        return SimpleNamespace(status=status, out=out, err=err)

    return run
