import json
import os
from dataclasses import replace

import pytest

import fusewright as fw
from fusewright.errors import ConfigError
from fusewright.files import SIZE_LIMITS
from fusewright.reporting.baseline import losses, read_baseline
from fusewright.reporting.site import Code, DroppedPart, Neighbor, Reason, RejectedProvider, Site
from tests.support.reports import report_of

WIDE = Reason(Code.NOT_ROW_LOCAL, "%amax_3 spans all rows")


def site(module, parts, **fields):
    defaults = {"status": "fused", "provider": "triton", "source": "model.py:10"}
    return Site(id=module, module=module, parts=tuple(parts.split("+")), **defaults | fields)


NORM, QUANT = site("层.0.norm", "add+rms_norm+quant"), site("层.0.proj", "quant")
BARE = replace(NORM, parts=("add", "rms_norm"))
READER = Neighbor("reader", "aten.mm", "model.py:11")


@pytest.fixture
def path(tmp_path):
    fw.assert_fusions(report_of(NORM), tmp_path / "fusions.json", update=True)
    return tmp_path / "fusions.json"


def compare(path, before, after, notes=()):
    fw.assert_fusions(report_of(*before), path, update=True)
    return fw.assert_fusions(report_of(*after, notes=notes), path)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([NORM], [replace(NORM, source="other.py:99", check="passed")]),
        ([BARE], [NORM, QUANT]),
        ([BARE, QUANT], [NORM]),
        ([site("q", "rms_norm"), site("attn", "rope+cache_write")], [site("q", "rms_norm+rope+cache_write")]),
        ([NORM], [site("层.0.norm", "rms_norm"), NORM]),
        ([NORM, replace(QUANT, status="declined", provider=None, reason=WIDE)], [NORM]),
    ],
    ids=["moved lines", "gains", "absorbed", "two parts absorbed", "a new site before it", "never fused"],
)
def test_what_is_no_loss(path, before, after):
    assert len(compare(path, before, after).sites) == len(after)


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (
            [NORM],
            [replace(BARE, source="model.py:14", dropped_parts=(DroppedPart("quant", WIDE),))],
            ["decode/层.0.norm/0 (model.py:14) lost quant", "%amax_3 spans all rows", "scale per token"],
        ),
        (
            [NORM],
            [replace(NORM, status="declined", provider=None, reason=WIDE)],
            ["lost add + rms_norm + quant"],
        ),
        (
            [NORM],
            [replace(NORM, provider="reference", rejected_providers=(RejectedProvider("triton", WIDE),))],
            ["lost its provider triton", "spans all rows"],
        ),
        ([NORM, QUANT], [NORM], ["decode/层.0.proj/0", "now: no site"]),
        ([replace(NORM, status="declined"), QUANT], [NORM], ["decode/层.0.proj/0"]),
        ([NORM, NORM], [NORM], ["decode/层.0.norm/1"]),
        ([NORM, QUANT], [BARE, QUANT, site("层.0.other", "quant")], ["decode/层.0.norm/0", "lost quant"]),
        (
            [replace(NORM, neighbours=(READER,))],
            [replace(BARE, neighbours=(READER, Neighbor("reader", "aten.mm", "model.py:30")))],
            ["why: its output is now read by aten.mm at model.py:30"],
        ),
    ],
    ids=[
        "a part",
        "all",
        "the provider",
        "the site",
        "beside a gain",
        "one of two",
        "split off",
        "a new reader",
    ],
)
def test_a_loss_names_the_site_and_the_cause(path, before, after, words):
    with pytest.raises(AssertionError, match=r"^1 of the sites") as lost:
        compare(path, before, after)
    assert [word for word in words if word not in str(lost.value)] == []


def test_sites_that_a_graph_break_hides(path):
    layers = [site(f"layers.{index}.norm", "rms_norm") for index in range(40)]
    with pytest.raises(AssertionError, match=r"(?s)layers.0.norm/0 and 39 like it.*model.py:7") as lost:
        compare(path, layers, [], [Reason(Code.GRAPH_BREAK, "print at model.py:7")])
    assert len(str(lost.value).splitlines()) == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_reads_the_same_however_it_was_saved(path, encoding):
    path.write_bytes(f"\n{path.read_text('utf-8')}".replace("\n", "\r\n\r\n").encode(encoding))
    assert read_baseline(path) == report_of(NORM)


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (changed(format=2), "has format 2, but this release reads format 1; upgrade"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: '{"model_type": "llama"}', "no report of format 1"),
        (changed(sites={}), "sites is no list"),
        (changed(sites=[7]), "damaged"),
        (changed(sites=[]), "holds no fused site"),
        (lambda text: text.replace('"fused"', '"fusd"'), "unknown status 'fusd'"),
        (lambda text: text.replace('"status"', '"state"'), "field 'status' is missing"),
        (lambda text: text.replace('["add", "rms_norm", "quant"]', '"add"'), "damaged"),
    ],
)
def test_a_damaged_baseline_is_refused_and_kept(path, damage, message):
    path.write_text(text := damage(path.read_text("utf-8")), "utf-8")
    for update in (False, True):
        with pytest.raises(ConfigError, match=message):
            fw.assert_fusions(report_of(NORM), path, update=update)
    assert path.read_text("utf-8") == text


def test_a_missing_or_huge_baseline(path):
    os.truncate(path, SIZE_LIMITS["baseline"] + 1)
    with pytest.raises(ConfigError, match="larger than 64 MiB"):
        read_baseline(path)
    with pytest.raises(ConfigError, match="--update writes one"):
        fw.assert_fusions(report_of(NORM), path.with_name("other.json"))


def test_a_baseline_that_would_guard_nothing_is_not_written(path):
    with pytest.raises(ConfigError, match="guard nothing"):
        fw.assert_fusions(report_of(replace(NORM, status="delegated")), path, update=True)
    assert read_baseline(path) == report_of(NORM)


def test_a_loss_that_leaves_no_reason_names_the_switch_that_was_turned_off(path):
    now = replace(report_of(BARE), config={"level": 2, "fuse_norm_quant": False})
    (loss,) = losses(read_baseline(path), now)
    assert loss.causes == ("fuse_norm_quant is off, and was not in the baseline",)
