"""Reads a supervisor's HTTP endpoint, past any proxy that the environment names."""

from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


def get(url):
    """The status and the text."""
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request("GET", "/" + url.split("/", 3)[3])
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def scrape(url):
    """Each metric's value, or its values by the one label that it has beside `run`."""
    status, text = get(f"{url}/metrics")
    assert status == 200, text
    seen = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if keys := [value for label, value in sample.labels.items() if label != "run"]:
                seen.setdefault(sample.name, {})[keys[0]] = sample.value
            else:
                seen[sample.name] = sample.value
    return seen
