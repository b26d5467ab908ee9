import io
import os

import pytest
from PIL import Image

from cutline import CutlineError
from cutline.datasets.options import DataOptions
from cutline.server.auth import resolve_token
from cutline.server.services.catalog import Catalog
from tests import tiny
from tests.media.test_images import HEIC, build_dng
from tests.serving import TOKEN


def test_cross_origin_requests_are_rejected(client):
    row, host = client.get_rows()["001.png"], f"localhost:{client.port}"
    image_path = f"/app/images/{row['id']}/jpeg"
    for headers in (
        {"Origin": "http://shop.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"},
    ):
        edit_response = client.post("/app/edits", json=[{"id": row["id"], "revision": 0, "text": "x"}], headers=headers)
        assert (edit_response.status_code, client.get(image_path, headers=headers).status_code) == (403, 403), headers
    assert client.get_rows()["001.png"] == row
    image_response = client.get(
        image_path, headers={"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    )
    assert (image_response.status_code, image_response.headers["cross-origin-resource-policy"]) == (200, "same-origin")
    page_response = client.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"})
    assert (page_response.status_code, "default-src 'none'" in page_response.headers["content-security-policy"]) == (
        200,
        True,
    )


def test_token_is_random_unless_the_environment_sets_it(monkeypatch):
    monkeypatch.delenv("CUTLINE_TOKEN", raising=False)
    assert resolve_token() != resolve_token()
    monkeypatch.setenv("CUTLINE_TOKEN", TOKEN)
    assert resolve_token() == TOKEN
    monkeypatch.setenv("CUTLINE_TOKEN", "short")
    with pytest.raises(CutlineError, match="16 or more"):
        resolve_token()


def test_only_static_files_are_served_without_the_token(client):
    image_path = f"/app/images/{client.get_rows()['001.png']['id']}/jpeg"
    assert client.get(image_path, headers={"Host": "archive"}).is_success
    del client.headers["Authorization"]
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {TOKEN}"}):
        for path in (image_path, "/app/status", "/api/search?q=a", f"/app/status?token={TOKEN}"):
            assert client.get(path, headers=headers).status_code == 401
        assert client.post("/api/caption", content=b"x", headers=headers).status_code == 401
    assert client.get("/static/%2E%2E/app/status").status_code == 404
    assert [client.get(path).status_code for path in ("/", "/docs", "/openapi.json", "/static/main.js")] == [200] * 4


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_symlinks_to_outside_the_directory_are_not_served(serve, image_directory, tmp_path):
    (private_directory := tmp_path / "photos-private").mkdir()
    Image.new("RGB", (9, 9)).save(private_directory / "secret.png")
    (private_directory / "secret.txt").write_text("A secret.")
    (image_directory / "file.png").symlink_to(private_directory / "secret.png")
    (image_directory / "directory").symlink_to(private_directory)
    (image_directory / "002.txt").symlink_to(private_directory / "secret.txt")
    (image_directory / "inside.png").symlink_to(image_directory / "001.png")
    with serve(image_directory) as client:
        rows = client.wait_for_tasks().get_rows()
        assert set(rows) == {"inside.png", *(f"00{number}.png" for number in (1, 3, 4, 5, 6, 7, 8))}
        assert "3 images are excluded" in client.request_json("/app/status")["tasks"]["reading"]["notes"][0]
        assert client.request_json("/api/search?q=square&nearest=true")["searched"] == len(rows)
        (image_directory / "003.png").unlink()
        (image_directory / "003.png").symlink_to(private_directory / "secret.png")
        image_id = rows["003.png"]["id"]
        assert client.get(f"/app/images/{image_id}/jpeg").status_code == 400
        assert client.post(f"/api/explain?picture={image_id}").status_code == 400
        for path in ("/app/images/001.png/jpeg", "/static/..%2Fapp.py", "/static/%2E%2E"):
            assert client.get(path).status_code == 404


def test_rows_outside_the_table_directory_require_the_images_option(serve, image_directory, tmp_path, monkeypatch):
    (table_directory := tmp_path / "tables").mkdir()
    Image.new("RGB", (9, 9)).save(table_directory / "own.png")
    table = tiny.write_table(
        table_directory / "t.csv", [["image"], ["own.png"], ["../photos/001.png"], [image_directory / "002.png"]]
    )
    with serve(table) as client:
        assert list(client.wait_for_tasks().get_rows()) == ["own.png"]
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    with serve(table, options=DataOptions(images="~/photos")) as client:
        assert client.wait_for_tasks().get_rows()[str(image_directory / "002.png")]["state"] == "draft"
    with pytest.raises(CutlineError, match="cannot be a URL"):
        Catalog(table, DataOptions(images="memory://photos"))


def test_images_are_served_as_upright_jpeg_and_a_truncated_one_fails_alone(serve, image_directory):
    pytest.importorskip("pi_heif")
    landscape_image, exif = Image.new("RGB", (60, 30), "blue"), Image.Exif()
    landscape_image.paste("red", (0, 0, 30, 30))
    exif[0x0112] = 6
    landscape_image.save(image_directory / "rotated.jpg", exif=exif)
    landscape_image.save(image_directory / "scan.tif", exif=exif)
    (image_directory / "phone.heic").write_bytes(HEIC)
    (image_directory / "camera.dng").write_bytes(build_dng((image_directory / "rotated.jpg").read_bytes(), 1))
    (image_directory / "truncated.jpg").write_bytes((image_directory / "rotated.jpg").read_bytes()[:200])
    with serve(image_directory) as client:
        rows = client.wait_for_tasks().get_rows()
        for name, large in (("rotated.jpg", False), ("scan.tif", True)):
            jpeg = Image.open(io.BytesIO(client.get(f"/app/images/{rows[name]['id']}/jpeg?large={large}").content))
            assert (jpeg.format, jpeg.size, dict(jpeg.getexif())) == ("JPEG", (30, 60), {})
            assert jpeg.getpixel((15, 5))[0] > 200 > jpeg.getpixel((15, 55))[0]
        for name in ("phone.heic", "camera.dng"):
            assert client.get(f"/app/images/{rows[name]['id']}/jpeg").content.startswith(b"\xff\xd8")
        assert [name for name, row in rows.items() if row["state"] != "draft"] == ["truncated.jpg"]
        assert client.edit_caption(rows["truncated.jpg"], "A caption.").status_code == 400
