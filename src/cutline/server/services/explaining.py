"""Computes explanations with the server's models, in the JSON format of the explanation viewer."""

from functools import partial
from typing import Any

from cutline.media.images import ImageSource
from cutline.progress import TaskStatus, capture_progress
from cutline.server.services.state import AppState

DUAL_ENCODER_ID = "matcher"
"""The model id that selects the search model."""
ADARIBERT_ID = "adaribert"


def explain_image(app_state: AppState, image: ImageSource, text: str | None, model_id: str | None, viewer: bool) -> Any:
    """With `viewer`, the result has the upright image as a `data:` URL, and whether the model truncated `text`."""
    with app_state.gate.model_load_lock:
        from cutline.api.explain import compute_explanation, validate_text
        from cutline.explaining.outputs import picture_url

    models, text = app_state.models, None if text is None else validate_text(text)
    get_display_image = partial(app_state.thumbnails.render_image, image, large=True)
    with capture_progress(TaskStatus()):
        if model_id == DUAL_ENCODER_ID:
            dual_encoder, _ = app_state.collection.search.get_index()
            explanation = compute_explanation(dual_encoder, image, get_display_image, text)
        elif model_id == ADARIBERT_ID:
            explanation = compute_explanation(app_state.load_adaribert(), image, get_display_image, text)
        else:
            # A text is usually a draft, from the page's preset. A new caption comes from the server's preset.
            preset = None if text is None else models.selection.preset
            with models.acquire_model(models[model_id] if model_id else models.current, preset) as model:
                explanation = compute_explanation(model, image, get_display_image, text)
    if not viewer:
        return explanation.to_json()
    is_truncated = text not in (None, explanation.text)
    return explanation.to_json(viewer=True) | {"picture": picture_url(explanation), "truncated": is_truncated}
