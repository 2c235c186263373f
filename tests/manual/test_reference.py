"""docs/reference.md against the code."""

import pytest

import preprocessors
import tensor_extension
from docs import make_reference as reference


def test_the_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.text(), "Run python docs/make_reference.py"


def test_every_public_name_is_there():
    public = {*preprocessors.__all__, *(f"tensor_extension.{name}" for name in tensor_extension.__all__)}
    assert public - set(reference.NAMES) == set()


@pytest.mark.parametrize("name", reference.NAMES)
def test_every_option_is_described_once(name):
    found = reference.find(name)
    summary, options = reference.described(found)
    listed = [option for names, meaning in options if meaning for option in names]
    in_summary = [each for each in reference.parameters(found) if each not in listed and f"`{each}`" in summary]
    assert sorted(listed + in_summary) == sorted(reference.parameters(found))
