"""The report in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from vqtrain.evaluation import saliency

from support import CAMERA, edit_json, load, name_tasks, split_of, tiny, write_dataset

pytestmark = pytest.mark.slow

JOINTS = [f"joint <b>{number}</b> of an arm with a long name" for number in range(12)]
TASKS = ["<img src=x onerror=alert(1)>", "a" * 150]


def write_data(root):
    def draw(key, row):
        episode = row // 8
        frame = np.full((96, 128, 3), 120, np.uint8)
        frame[40:50, 10 * episode : 10 * episode + 8] = (220, 30, 30)
        return frame * (episode not in (1, 4))

    actions = np.random.default_rng(0).normal(size=(80, 12)).cumsum(axis=0)
    write_dataset(root, [8] * 10, cameras={CAMERA: (96, 128)}, draw=draw, numbers={"action": actions})
    edit_json(root / "meta/info.json", lambda info: info["features"]["action"].update(names=JOINTS))
    return name_tasks(root, TASKS * 5)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_it_fits_a_phone_and_a_laptop_works_offline_and_keeps_text_as_text(cli, tmp_path, report):
    cli(*tiny(write_data(tmp_path / "<i>data"), "run"), "--job_name=<script>alert(1)</script>")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in (360, 1366):
            page = browser.new_context(viewport={"width": width, "height": 760}, offline=True).new_page()
            requested = []
            page.on("request", lambda request, urls=requested: urls.append(request.url))
            page.goto((tmp_path / "run/report.html").as_uri())
            page.locator("video").scroll_into_view_if_needed()
            page.wait_for_function("document.querySelector('video').currentTime > 0")
            assert [url for url in requested if not url.startswith("data:")] == [page.url]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            headings = page.locator("h2").all_inner_texts()
            assert headings[:3] == ["Not ready", "Predicted and demonstrated motion", "What to record next"]
            assert page.locator(".verdict h2").bounding_box()["y"] < 760
            assert page.locator("script, b, i, img[onerror]").count() == 0
            assert all(text in page.inner_text("body") for text in (*TASKS, "<i>data", "<script>"))
            widths = page.evaluate("Array.from(document.images, image => [image.alt, image.width, image.naturalWidth])")
            assert all(shown > 0.85 * natural > 0 for _, shown, natural in widths)
            assert set(JOINTS) <= {alt for alt, _, _ in widths}
        browser.close()


def test_a_black_episode_does_not_blank_the_overlay(tmp_path):
    [overlay] = saliency.where_objects_lay(split_of(load(write_data(tmp_path / "data")), 0))
    assert np.median(overlay) == pytest.approx(120, abs=5)
    assert (overlay[0, ..., 0] > 180).any(axis=0).sum() > 50
