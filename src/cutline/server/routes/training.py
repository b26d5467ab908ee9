"""Routes for training runs, and for the selection of the drafts' model, preset and prompt."""

from typing import Annotated

from fastapi import APIRouter, Body

from cutline.server.dependencies import AppStateDep, CollectionDep
from cutline.server.schemas import AsciiJSONResponse, BoundedText, BuiltInPreset, StrictModel
from cutline.server.services.training import MIN_CAPTIONS

router = APIRouter()


class PresetRequest(StrictModel):
    preset: BuiltInPreset | None = None
    prompt: BoundedText | None = None


@router.get("/training")
def list_rounds(app_state: AppStateDep, collection: CollectionDep) -> AsciiJSONResponse:
    models = app_state.models
    rounds = [
        {
            "id": reference.id,
            "label": reference.label,
            "directory": reference.source,
            **collection.training.read_round_summary(reference),
        }
        for reference in reversed(models.list_models())
        if reference.is_training_round
    ]
    return AsciiJSONResponse({"min_captions": MIN_CAPTIONS, "directory": str(models.directory), "rounds": rounds})


@router.post("/training")
def start_training(collection: CollectionDep) -> None:
    collection.training.start()


@router.post("/training/cancel")
def cancel_training(collection: CollectionDep) -> None:
    collection.training.cancel()


@router.post("/model")
def select_model(app_state: AppStateDep, id: Annotated[str, Body(embed=True)]) -> None:
    app_state.drafting.switch_model(id)


@router.post("/preset")
def select_preset(app_state: AppStateDep, body: PresetRequest) -> None:
    app_state.drafting.switch_preset(body.preset, (body.prompt or "").strip() or None)
