"""The page of `dovetail explain` in a real browser."""

from pathlib import Path

from cli_support import table
from explain_support import data_parallel
from report_support import MARKUP
from test_page import colour_at, sections, text


def test_the_page_shows_who_waits_for_whom(browser):
    early = data_parallel(0, peer_ready=7000, name=MARKUP).save(f"{MARKUP.replace('/', '')}.json")
    late = data_parallel(1, delay=3000, clock=987_654).save("1.json")
    table("explain", early, late, "--against", late, "-o", "page.html")
    browser.open(Path("page.html"))
    assert sections(browser) == [
        "changes",
        "what-if",
        "timeline",
        "steps",
        "collectives",
        "late",
        "notes",
    ]
    assert "rank 1 starts late" in text(browser, "#conclusions")
    assert "link=2x 9 ms 10.0% 10.0% to 10.0%" in text(browser, "#what-if")
    assert [colour_at(browser, "rank 0", 0, at) for at in (1500, 5500)] == ["matmul", "peers"]
    assert [colour_at(browser, "rank 1", 0, at) for at in (1500, 8500)] == ["idle", "collective"]
    browser.evaluate("page.timeline.chart.select(page.timeline.chart.tracks[3], 0)")
    assert " ".join(MARKUP.split()) in text(browser, "#details")
