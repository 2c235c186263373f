"""A format in one file. docs/architecture.md points here as the example."""

import json

from preprocessors import files
from preprocessors.sources import Source, register
from preprocessors.sources.shared.paths import join, parent_of


@register
class JsonLines(Source):
    description = "a file of JSON lines"
    suffixes = (".jsonl",)

    def __init__(self, location, options):
        super().__init__(location, options)
        self._lines = files.read_file(self.location).splitlines()

    def __len__(self):
        return len(self._lines)

    def row(self, number):
        row = json.loads(self._lines[number])
        return row | {"image": join(parent_of(self.location), row["image"])}
