"""The alert rules and the dashboard, against their own tools and against the real service."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from prometheus_client.parser import text_string_to_metric_families

from tests.support.certified import make_certified_model
from tests.support.models import make_tile_png
from tests.support.server import Server, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
RULE_TESTS = Path(__file__).with_name("alerts_test.yml")
GROUPS = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"]}
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
QUERIES = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="no promtool")


def run_promtool(*arguments):
    process = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@needs_promtool
def test_alert_rules_pass_unit_tests():
    run_promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    run_promtool("test", "rules", RULE_TESTS)
    assert set(re.findall(r'alertname="(\w+)"', RULE_TESTS.read_text())) == ALERTS.keys()


@needs_promtool
def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query{index}", "expr": query["expr"].replace("$__rate_interval", "1m")}
        for index, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    run_promtool("check", "rules", tmp_path / "rules.yml")


def collect_leaves(tree, path=()):
    if not isinstance(tree, dict | list):
        return {(*path, tree)}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {leaf for name, branch in branches for leaf in collect_leaves(branch, (*path, name))}


def test_dashboard_round_trips_through_grafana_model():
    register_default_plugins()
    round_tripped = json.loads(JSONEncoder().encode(Dashboard.from_json(DASHBOARD)))
    assert not collect_leaves(DASHBOARD) - collect_leaves(round_tripped)


def test_referenced_metrics_and_labels_are_exported(tmp_path):
    with Server(tmp_path, **make_certified_model(tmp_path).settings) as server:
        server.http.post("/v1/predict", content=make_tile_png(1)).raise_for_status()
        wait_until(lambda: "demur_drifted{" in server.http.get("/metrics").text)
        exposition = server.http.get("/metrics").text
    exported = defaultdict(set)
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            exported[sample.name] |= {"job", "instance", *sample.labels}
    for rule in [*ALERTS.values(), *QUERIES]:
        names = set(re.findall(r"demur_\w+", rule["expr"]))
        assert names
        assert names <= exported.keys()
        groupings = " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", rule["expr"]))
        matched = re.findall(r'(\w+)[=!]~?=?"', rule["expr"])
        templated = re.findall(r"\{\{(?: \$labels\.)?(\w+)", str(rule))
        labels = {*re.findall(r"\w+", groupings), *matched, *templated}
        assert labels <= set.union(*(exported[name] for name in names)), rule
