"""The shipped queries, and Prometheus's HTTP API."""

import json
from urllib.parse import urlencode

import yaml

from tests.deploy.images import DEPLOY

MONITORING = DEPLOY / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = [
    rule["alert"] for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
]


class Prometheus:
    def __init__(self, get):
        self._get = get

    def ask(self, path, **parameters):
        status, text = self._get(f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]

    def empty_queries(self, run):
        return [query for query in QUERIES if not self.values(query.replace("$run", run))]

    def rules(self):
        return self.ask("rules")["groups"][0]["rules"]

    def alerts(self):
        """Pending or firing."""
        return self.ask("alerts")["alerts"]
