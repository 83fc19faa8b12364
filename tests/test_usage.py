"""Usage by period, tenant and model, on a real server that has been reloaded and restarted."""

import csv
import io
import os
import signal
import subprocess
from datetime import UTC, date, datetime, timedelta, timezone
from types import SimpleNamespace

import numpy as np
import pytest

from tensorpier import OdlaStatus
from tensorpier._usage import moment_text, write_csv
from tests.support.either_client import KINDS, client_of
from tests.support.keyed_server import KeyedServer, key_of, refusal
from tests.support.onnx_models import save, scale
from tests.support.server import BIN, wait_until

ONE = {"x": np.float32([[1]])}
STAYING = {"root": {"admin": True}, "=1+1": {"upload": True}, "idle": {}}


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    for name in ("double", "@SUM(A1)"):
        save(scale(2), folder / f"models/{name}.onnx")
    settings = {"models": folder / "models", "state_dir": folder / "state"}
    with KeyedServer(folder, STAYING | {"leaver": {}}, **settings) as first, first.tenant("=1+1") as pier:
        began = datetime.now(UTC)
        for _ in range(3):
            pier.infer("double", ONE)
        middle = datetime.now(UTC)
        assert len(list(pier.map("@SUM(A1)", [ONE] * 100))) == 100
        refusal(OdlaStatus.INVALID_PARAM, pier.infer, "double", {"z": ONE["x"]})
        refusal(OdlaStatus.FILE_NOT_EXIST, pier.infer, "nothing", ONE)
        pier.run_op("onnx.Neg", [ONE["x"]])
        with first.tenant("leaver") as leaver:
            leaver.infer("double", ONE)
        config = folder / "config.toml"
        config.write_text(config.read_text().partition('[tenants."leaver"]')[0])
        first.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "is reloaded" in first.log())
    restarted = datetime.now(UTC)
    with KeyedServer(folder, STAYING, "--frontends=2", **settings) as server:
        with server.tenant("=1+1") as pier:
            pier.infer("double", ONE)
        yield SimpleNamespace(server=server, began=began, middle=middle, restarted=restarted)


def counts(reports):
    for report in reports:
        for name in ("requests", "failures", "device_seconds", "queue_seconds"):
            assert report[name] == pytest.approx(sum(each[name] for each in report["models"]))
    return {
        (report["tenant"], each["model"]): (each["requests"], each["failures"])
        for report in reports
        for each in report["models"]
        if each["requests"]
    }


@pytest.mark.parametrize("kind", KINDS)
def test_each_period_has_what_was_sent_in_it(past, door, kind):
    with client_of(kind, past.server.url(door), key_of("root")) as pier:
        assert counts(pier.usage(since=past.began, until=past.middle)) == {("=1+1", "double"): (3, 0)}
        assert counts(pier.usage(since=past.middle, until=past.restarted)) == {
            ("=1+1", "@SUM(A1)"): (100, 0),
            ("=1+1", "double"): (1, 1),
            ("=1+1", "(unknown)"): (1, 1),
            ("=1+1", "onnx.Neg"): (1, 0),
            ("leaver", "double"): (1, 0),
        }
        assert counts(pier.usage(since=past.restarted)) == {("=1+1", "double"): (1, 0)}
        assert counts(pier.usage(until=past.began)) == {}
        lifetime, widest = pier.usage(), pier.usage(since=datetime.min, until=datetime.max)
    assert [each["tenant"] for each in lifetime] == list(STAYING)
    assert counts(widest) == counts(lifetime) | {("leaver", "double"): (1, 0)}
    assert lifetime[1]["device_seconds"] == pytest.approx(widest[1]["device_seconds"])
    assert lifetime[1]["device_seconds"] > 0


def test_a_tenant_sees_only_its_own_and_a_time_may_take_any_form(past, door):
    nepal = timezone(timedelta(hours=5, minutes=45))
    with past.server.tenant("=1+1", door) as pier:
        for until in (past.middle.astimezone(nepal), past.middle.astimezone().replace(tzinfo=None), str(past.middle)):
            (own,) = pier.usage(since=date(2020, 1, 1), until=until)
            assert (own["requests"], datetime.fromisoformat(own["until"])) == (3, past.middle)
        assert "before since" in refusal(OdlaStatus.INVALID_PARAM, pier.usage, since=past.middle, until=past.began)
        assert pier.usage(since=timedelta(days=1), until=past.middle.timestamp())[0]["requests"] == 3
    with past.server.tenant("idle", door) as pier:
        assert [(each["tenant"], each["requests"]) for each in pier.usage(since=past.began)] == [("idle", 0)]


@pytest.mark.parametrize(
    "form",
    [
        *("2026-03-01T02:00+02:00", "2026-03-01 02:00:00 +0200", "20260301T020000+02", "2026-02-28T19:00-05:00"),
        *("2026-03-01t00:00:00.000000000z", "2026-03-01 00:00 UTC", "2026-03-01Z", "1772323200", "1772323200.0"),
    ],
)
def test_a_time_means_the_same_in_the_sdk_and_in_a_query_as_people_type_it(past, form):
    march = datetime(2026, 3, 1, tzinfo=UTC)
    assert datetime.fromisoformat(moment_text("since", form)) == march
    report = past.server.http("GET", f"/v1/usage?since={form.replace(' ', '%20')}").json()[0]
    assert datetime.fromisoformat(report["since"]) == march


def test_a_month_an_age_and_a_date_with_an_offset():
    assert moment_text("since", "2026-03") == moment_text("since", date(2026, 3, 1))
    assert moment_text("since", "2026-03-01+02:00") == "2026-03-01T00:00:00+02:00"
    for age in "36h", "1.5d", timedelta(hours=36):
        before, read, after = datetime.now(UTC), moment_text("since", age), datetime.now(UTC)
        assert before <= datetime.fromisoformat(read) + timedelta(hours=36) <= after


@pytest.mark.parametrize(
    "given", ["", 2026, True, "1801011200000", "2026-02-30", "03/01/2026", "9" * 30 + "d", np.datetime64("2026-03-01")]
)
def test_what_could_be_misread_is_refused(given):
    assert "until must be" in refusal(OdlaStatus.INVALID_PARAM, moment_text, "until", given)


def test_a_bad_query_is_refused(past):
    refused = past.server.http("GET", "/v1/usage?since=yesterday")
    assert (refused.code, "'yesterday'" in refused.json()["error"]) == (400, True)


def test_the_command_prints_csv_whose_names_stay_text(past):
    def run(*flags):
        command = [BIN / "tensorpier", "usage", "--url", past.server.url("http"), "--key", key_of("root"), *flags]
        return subprocess.check_output(command, text=True, env=os.environ | {"TZ": "IST-5:30"})

    def requests(*flags):
        return {(row["tenant"], row["model"]): row["requests"] for row in csv.DictReader(io.StringIO(run(*flags)))}

    everything = requests("--csv")
    assert (everything["'=1+1", "'@SUM(A1)"], everything["leaver", "double"]) == ("100", "1")
    local = (past.middle + timedelta(hours=5, minutes=30)).replace(tzinfo=None)
    assert requests("--csv", "--since=2020-01-01", f"--until={local}") == {("'=1+1", "double"): "3"}
    assert f"until {past.middle.isoformat()}" in run(f"--until={local}")


def test_no_name_becomes_a_formula_or_another_name():
    names = ["=1", "+1", "-1", "@a", " =1", "\t=1", "'=1", "\uff1d1", "a;=1", 'a",=1', "Zoë"]
    amounts = dict.fromkeys(["requests", "failures", "device_seconds", "queue_seconds"], 1)
    amounts |= {"prompt_tokens": 2, "generated_tokens": 3, "kind": "model"}
    reports = [{"tenant": name, "since": None, "until": None, "models": [{"model": name, **amounts}]} for name in names]
    write_csv(reports, file := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(file.getvalue())))
    expected = [f"'{name}" for name in names[:-3]] + names[-3:]
    assert [row["tenant"] for row in rows] == [row["model"] for row in rows] == expected
    assert '"a;=1"' in file.getvalue()
    assert (rows[0]["prompt_tokens"], rows[0]["generated_tokens"]) == ("2", "3")
