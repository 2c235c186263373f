"""docs/reference.md against the code. Where a signature has changed, the failure shows the text to put there."""

import inspect
import pkgutil
import re

import pytest

import preprocessors
import tensor_extension
from preprocessors.storage.options import PackOptions
from tests.manual.pages import ROOT

ROWS = re.findall(r"^\| (`.*?) \| (.*) \|$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
ENTRIES = {entry.partition("(")[0]: entry for names, _ in ROWS for entry in re.findall("`(.*?)`", names)}


def find(name):
    return pkgutil.resolve_name(name if name.startswith("tensor_extension.") else f"preprocessors.{name}")


def arguments(function):
    bare = [
        each.replace(default=each.empty, annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text = str(inspect.Signature(bare))
    return text.replace("**options", ", ".join(PackOptions.keywords())) if function is preprocessors.pack else text


def entry_for(name):
    found = find(name)
    is_plain = isinstance(found, property) or (inspect.isclass(found) and issubclass(found, Exception))
    return name if is_plain else name + arguments(found)


def test_every_public_name_is_there():
    public = {*preprocessors.__all__, *(f"tensor_extension.{name}" for name in tensor_extension.__all__)}
    assert public - set(ENTRIES) == set()


@pytest.mark.parametrize("name", ENTRIES)
def test_the_arguments_are_those_of_the_code(name):
    assert ENTRIES[name] == entry_for(name)


def test_every_row_links_to_a_page():
    assert [names for names, meaning in ROWS if not re.search(r"\]\([\w-]+\.md", meaning)] == []
