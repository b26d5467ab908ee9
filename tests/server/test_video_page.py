"""Clips in the web app."""

import re

import httpx2

from tests.browser import open_page
from tests.clips import GREEN, create_frames, write_video


def test_a_search_hit_plays_from_its_scene_through_a_url_for_that_video_alone(browser, serve, tmp_path):
    from playwright.sync_api import expect

    write_video(tmp_path / "trip.webm", codec="libvpx-vp9")
    write_video(tmp_path / "old.avi", [((0, 200, 200), 1)], codec="mpeg4")
    next(create_frames([(GREEN, 1)])).save(tmp_path / "green.png")
    with serve(tmp_path) as client:
        rows = client.wait_for_tasks().get_rows()
        hits = client.request_json(f"/api/search?like={rows['green.png']['id']}&nearest=true")["hits"]
        timestamps = {hit["image"]: hit["timestamp"] for hit in hits}
        assert timestamps["green.png"] is None and 7 <= timestamps["trip.webm"] < 9

        with open_page(browser, client) as page:
            page.get_by_role("option", name="old.avi. Video").click()
            page.locator("video").evaluate("video => { video.play().catch(() => {}); }")
            expect(page.locator(".inspector .viewer")).to_contain_text("cannot play")
            page.get_by_role("option", name="green.png").click()
            page.get_by_role("button", name="More like this").click()
            page.get_by_role("option", name=re.compile(r"trip\.webm\. Video at 0:0[78]")).click()
            expect(page.locator("video")).to_have_js_property("ended", True)
            assert abs(page.locator("video").evaluate("video => video.played.start(0)") - timestamps["trip.webm"]) < 0.2
            url = page.locator("video").evaluate("video => video.src").partition("#")[0]

        with httpx2.Client(trust_env=False) as anonymous_client:
            response = anonymous_client.get(url, headers={"Range": "bytes=4-9"})
            assert (response.status_code, response.content) == (206, (tmp_path / "trip.webm").read_bytes()[4:10])
            other_urls = (url.partition("?")[0], url.replace(rows["trip.webm"]["id"], rows["old.avi"]["id"]))
            assert [anonymous_client.get(other_url).status_code for other_url in other_urls] == [401, 401]
            assert anonymous_client.get(url, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert client.get(f"/app/videos/{rows['green.png']['id']}").status_code == 404
