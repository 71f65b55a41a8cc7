import json
import re
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.config import SWITCHES
from fusewright.reporting.site import Code, DroppedPart, Reason, Site
from tests.support.reports import report_of

STORED = Path(__file__).with_name("format1.json")
DOCS = Path(__file__).parents[2] / "docs"


def site(module, status="fused", **fields):
    return Site(id=module, module=module, status=status, parts=("add", "rms_norm"), **fields)


def test_a_stored_report_opens_whole():
    stored = json.loads(STORED.read_text())
    assert json.loads(fw.Report.from_dict(stored).to_json()) == stored


@pytest.mark.parametrize(
    ("data", "message"), [({"format": 2}, "format 1"), ([], "format 1"), ({"format": 1}, "damaged")]
)
def test_other_files_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        fw.Report.from_dict(data)


def test_an_id_does_not_depend_on_other_sites():
    alone, among = report_of(site("b.norm")), report_of(site("a.norm"), site("b.norm"))
    assert alone.sites[0].id == among.sites[1].id == "decode/b.norm/0"


def test_the_text_groups_equal_layers_and_gives_each_reason_once():
    reason = Reason(Code.DISABLED, "switched off")
    layers = [site(f"layers.{i}.norm", provider="triton", check="passed") for i in range(80)]
    text = str(report_of(*layers, site("a", "declined", reason=reason), site("b", "declined", reason=reason)))
    assert re.search(r"80 x fused +add \+ rms_norm +layers\.\*\.norm +\(triton, check passed\)", text)
    assert text.count("switched off") == 1
    assert "80 fused, 0 delegated, 2 declined" in text


@pytest.mark.parametrize(
    ("entry", "part", "message"),
    [
        (site("a", "delegated", reason=Reason(Code.NO_PROVIDER, "on cpu")), "add", "first at a: on cpu"),
        (site("a", dropped_parts=(DroppedPart("quant", Reason(Code.CYCLE, "a loop")),)), "quant", "a loop"),
        (site("a"), "pad", "none was found"),
    ],
)
def test_require(entry, part, message):
    report_of(site("b")).require("add", "rms_norm")
    with pytest.raises(fw.FusionError, match=message):
        report_of(site("b"), entry).require(part)


@pytest.mark.parametrize(
    ("page", "names"), [("report.md", list(Code)), ("config.md", list(SWITCHES)), ("ops.md", fw.ops.__all__)]
)
def test_the_docs_explain_every_name(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if f"`{name}" not in text] == []
