import weakref
from unittest.mock import Mock

from cutline.server.services import unloading
from tests.serving import start_server


def test_idle_models_are_freed_and_loaded_again_on_demand(
    image_directory, tiny_smolvlm, tiny_siglip, tmp_path, monkeypatch
):
    (preset := tmp_path / "preset.toml").write_text(f'verifier = "{tiny_siglip.as_posix()}"\nmax_words = 5')
    monkeypatch.setenv("CUTLINE_PRESET", str(preset))
    with start_server(image_directory, model=tiny_smolvlm, matcher=tiny_siglip) as client:
        models, unloader = client.wait_for_tasks().app_state.models, client.app_state.unloader

        def request_results():
            response = client.post("/api/caption", content=(image_directory / "001.png").read_bytes())
            return response.json()["caption"], client.request_json("/api/search?q=red")

        expected = request_results()
        with models.acquire_model(models.current) as model:
            backend_reference = weakref.ref(model.backend)
        del model
        unloader.unload_models()
        assert backend_reference()
        with monkeypatch.context() as patch:
            patch.setattr(unloading, "IDLE_TIMEOUT_SECONDS", 0)
            unloader.unload_models()
        assert not backend_reference()
        assert request_results() == expected


def test_encoders_are_unloaded_once_when_the_background_tasks_finish(monkeypatch):
    monkeypatch.setattr(unloading, "unload_idle_sessions", unload_sessions := Mock(return_value=1))
    monkeypatch.setattr(unloading.ModelUnloader, "_run", lambda _: None)
    monkeypatch.setattr(unloading.gc, "collect", lambda: None)
    run_counts = [None, 2, 2]
    unloader = unloading.ModelUnloader(Mock(unload_idle_models=lambda _: 0), iter(run_counts).__next__)
    for _ in run_counts:
        unloader.unload_models()
    assert [call.args for call in unload_sessions.call_args_list] == [(300, 300), (300, 0), (10, 0), (300, 300)]
