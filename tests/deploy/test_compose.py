"""The compose file's server and Prometheus, as processes, and every query of the dashboard and the autoscaler."""

import json
import math
import re
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
import yaml

from tensorpier import OdlaError
from tests.deploy.pods import render
from tests.deploy.programs import DEPLOY, Program, new_host, run, serves_a_model_and_an_op
from tests.support.server import COMMAND, wait_until

pytestmark = pytest.mark.deploy

KEY = "open-sesame"
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/tensorpier.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
(RULE,) = yaml.safe_load((DEPLOY / "prometheus/adapter-values.yaml").read_text())["rules"]["custom"]


@pytest.fixture(scope="module")
def services(few_models):
    env = {"TENSORPIER_KEY": KEY, "MODELS": str(few_models)}
    return json.loads(run("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format=json", env=env))[
        "services"
    ]


def on_the_host(service, path):
    """The file that the container sees at this path."""
    (volume,) = [each for each in service["volumes"] if Path(path).is_relative_to(each["target"])]
    return Path(volume["source"], Path(path).relative_to(volume["target"]))


@pytest.fixture(scope="module")
def pier_server(services):
    service, host = services["tensorpier"], new_host()
    flags = [flag.replace("/models", str(on_the_host(service, "/models"))) for flag in service["command"]]
    env = {name: value for name, value in service["environment"].items() if value is not None}
    ports = [port["target"] for port in service["ports"]]
    with Program([*COMMAND, *flags], host, *ports, env=env | {"TENSORPIER_HOST": host}) as running:
        yield running.wait_for()


@pytest.fixture(scope="module")
def prometheus(services, pier_server, tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("prometheus"), new_host()
    (folder / "key").write_text(KEY)
    assert [each["source"] for each in services["prometheus"]["secrets"]] == ["key"]
    text = on_the_host(services["prometheus"], "/etc/prometheus/prometheus.yml").read_text()
    config = yaml.safe_load(text.replace("/run/secrets", str(folder)).replace("tensorpier:", f"{pier_server.host}:"))
    config["global"]["scrape_interval"] = "250ms"
    # As Prometheus labels a pod.
    config["scrape_configs"][0]["static_configs"][0]["labels"] = {"namespace": "team", "pod": "tensorpier-0"}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}", f"--web.listen-address={host}:9090"]
    with Program(["prometheus", *flags], host, 9090) as running:
        yield running.wait_for("/-/ready")


def values_of(prometheus, query):
    reply = prometheus.http("GET", "/api/v1/query?" + urlencode({"query": query})).json()
    assert reply["status"] == "success", reply
    return [number for each in reply["data"]["result"] if math.isfinite(number := float(each["value"][1]))]


def test_every_query_has_data(prometheus, pier_server):
    delay = RULE["metricsQuery"].replace("<<.GroupBy>>", "pod")
    delay = delay.replace("<<.LabelMatchers>>", 'namespace="team",pod=~"tensorpier-0|tensorpier-1"')
    assert wait_until(lambda: values_of(prometheus, RULE["seriesQuery"])) == [1]
    assert values_of(prometheus, delay) == [0], "a replica that has had no request"

    variables = {"$__rate_interval": "1m", "$__range": "30m", "$instance": ".*", "$tenant": ".*"}
    queries = [re.sub(r"\$\w+", lambda name: variables[name[0]], query) for query in QUERIES]
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        queries.append(f'{metric}{{{label}!=""}}')

    for _ in range(2):  # a rate needs two scrapes, and a quantile some change between them
        serves_a_model_and_an_op(pier_server, KEY)
        with pier_server.client("http", key=KEY) as pier, pytest.raises(OdlaError):
            pier.infer("spin", {"steps": np.float32(1)})
        total = sum(map(float, re.findall(rb"(?m)^tensorpier_requests_total\S* (.*)", scrape(pier_server))))
        wait_until(lambda total=total: values_of(prometheus, "sum(tensorpier_requests_total)") == [total])
    assert [query for query in queries if not values_of(prometheus, query)] == []
    (seconds,) = values_of(prometheus, delay)
    assert seconds > 0


def scrape(server):
    return server.http("GET", "/metrics", key=KEY).body


def test_the_autoscaler_asks_for_the_adapters_metric():
    autoscaler = render({"autoscaling": {"enabled": True}})["HorizontalPodAutoscaler", "tensorpier"]
    assert [metric["pods"]["metric"]["name"] for metric in autoscaler["spec"]["metrics"]] == [RULE["name"]["as"]]


def test_grafana_is_given_the_dashboard_and_the_way_to_prometheus(services):
    grafana = services["grafana"]

    def provisioned(kind):
        (file,) = on_the_host(grafana, f"/etc/grafana/provisioning/{kind}").iterdir()
        return yaml.safe_load(file.read_text())

    home = grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert json.loads(on_the_host(grafana, home).read_text()) == DASHBOARD
    assert provisioned("dashboards")["providers"][0]["options"]["path"] == str(Path(home).parent)
    source = urlsplit(provisioned("datasources")["datasources"][0]["url"])
    assert [port["target"] for port in services[source.hostname]["ports"]] == [source.port]
