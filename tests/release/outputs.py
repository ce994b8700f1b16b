"""The fields of the commands' JSON, gathered from what they print."""

from collections import defaultdict

from tests.release.commands import mqrl

# The keys of these are names of the user's choosing, or depend on the run.
NAMED = {"policies", "arrays", "removed", "info", "best_info"}
NAMED |= {"[].settings", "best.settings", "trials[].settings"}

_TYPES = {bool: "bool", int: "number", float: "number", str: "text", list: "list", dict: "object"}


class Outputs:
    def __init__(self, *words):
        self.found, self._words = defaultdict(set), words

    def run(self, command, *words, **options):
        return self.note(f"mqrl {command}", mqrl(*command.split(), *words, *self._words, **options))

    def note(self, name, document):
        seen = self.found[name] | set(fields(document))
        self.found[name] = seen - {field.rpartition(":")[0] for field in seen}
        return document


def fields(value, path=""):
    """`steps.lost:number`, `workers[].id:text`, `policies.*.updates:number`."""
    if path and not (path.endswith(("[]", "*")) and isinstance(value, dict)):
        yield path if value is None else f"{path}:{_TYPES[type(value)]}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}.{'*' if path in NAMED else key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
