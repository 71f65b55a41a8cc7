"""The page, in a real browser."""

import shutil
from dataclasses import replace

import pytest

from fusewright.reporting.html import render_page
from fusewright.reporting.site import Code, DroppedPart, Listing, Neighbor, Reason, Saving, Site
from tests.support.reports import report_of

MARKUP = "</title></pre></script><img src=x onerror=\"document.title='ran'\">{{ 7 * 7 }}模型"


def layer(index):
    def site(name, position, *parts, **fields):
        module, fields = f"model.layers.{index}.{name}", {"status": "fused", "provider": "triton"} | fields
        return Site(id=module, module=module, position=position, parts=parts, **fields)

    first = site(
        "q_proj", 2, "linear", saved=Saving(9, 2500), listing=Listing("aten.mm", "fusewright.linear")
    )
    why = Reason(Code.NOT_ROW_LOCAL, "%amax spans all rows")
    odd = {"status": "declined", "provider": None, "reason": why} if index == 2 else {}
    return [
        site("mlp", 3, "swiglu", **odd),
        first,
        site("norm", 1, "rms_norm", "linear", region=first.id),
    ]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    page, events = browser.new_page(), []
    page.on("pageerror", events.append)
    page.on("request", lambda request: events.append(request.url))
    path = tmp_path / "report.html"

    def open_report(report):
        path.write_text(render_page(report), "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert events == [path.as_uri()]  # no error, and nothing else loaded


def test_layers_are_drawn_as_regions_and_can_be_filtered(show):
    page = show(report_of(*(site for index in range(5) for site in layer(index))))
    assert page.locator("h3").all_inner_texts() == ["model.layers 0 to 1, 3 to 4", "model.layers 2"]
    first, declined, shown = (
        page.locator(f".region{kind}") for kind in (" >> nth=0", ".declined", ":visible")
    )
    assert first.locator(".part").all_inner_texts() == ["rms_norm", "linear"]
    assert "norm, q_proj" in first.inner_text() and "saves 9 launches, 2.5 kB" in first.inner_text()
    assert "spans all rows" in declined.inner_text() and "scale per token" in declined.inner_text()
    colors = [region.evaluate("e => getComputedStyle(e).borderLeftColor") for region in (first, declined)]
    assert colors[0] != colors[1]

    assert not first.locator("pre.before").is_visible()
    first.locator("summary").click()
    assert first.locator("pre:visible").all_inner_texts() == ["aten.mm", "fusewright.linear"]

    page.get_by_label("Filter").fill("SwiGLU decode")
    assert (shown.count(), page.locator("#count").inner_text()) == (2, "2 of 4 regions")
    page.get_by_label("Outcome").select_option(label="declined")
    assert page.locator("h3:visible").all_inner_texts() == ["model.layers 2"]
    page.get_by_label("Filter").fill("rope")
    assert shown.count() == 0


def test_names_paths_and_source_lines_stay_text(show):
    reason = Reason(MARKUP, MARKUP)
    site = Site(
        id=MARKUP,
        module=f"{MARKUP}.0.{MARKUP}",
        source=MARKUP,
        status="fused",
        parts=(MARKUP,),
        provider=MARKUP,
        dropped_parts=(DroppedPart(MARKUP, reason),),
        neighbours=(Neighbor("reader", MARKUP, MARKUP),),
        listing=Listing(MARKUP, MARKUP),
    )
    page = show(replace(report_of(site), notes=[reason], subject={"model": MARKUP}))
    assert page.title() == f"{MARKUP} on h100"
    assert page.locator("h1, pre, .part").all_text_contents() == [MARKUP] * 5
    assert page.locator("img").count() == 0
