"""The values that users gave to fields, in table cells or in review. They replace the computed values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cutline.annotations.field_values import FieldCell, FieldCorrection, find_field_corrections, find_field_drafts
from cutline.datasets.sample import Sample
from cutline.datasets.tables.table import find_cell
from cutline.outputs.fields import Annotations, FieldValue, OutputField, find_confidence_field
from cutline.outputs.result import Caption


class HumanInput(NamedTuple):
    """What users have entered for one field of one image."""

    cell: str = ""
    """The table cell, unless it is a draft."""
    correction: FieldCorrection | None = None

    @property
    def is_corrected(self) -> bool:
        return bool(self.correction and self.correction.overrides(self.cell))

    @property
    def text(self) -> str | None:
        """The human value as a table cell, or None if there is none."""
        return self.correction.text if self.correction and self.is_corrected else self.cell or None


type HumanInputs = Mapping[OutputField, HumanInput]


def find_human_inputs(
    samples: Sequence[Sample], fields: Sequence[OutputField], reads_all_columns: bool
) -> dict[str, HumanInputs]:
    """Return the inputs by sample name. Without `reads_all_columns`, only supervised fields are read from the table."""
    editable_fields = {field.name: field for field in fields if not field.detail_of}
    cells = []
    for field in editable_fields.values():
        confidence_field = find_confidence_field(fields, field)
        for sample in samples if reads_all_columns or field.is_supervised else ():
            # A column named like a field, such as `text`, may hold the captions.
            if (text := _get_cell(sample, field)) and (field.is_supervised or text not in sample.texts):
                lacks_confidence = bool(confidence_field and not _get_cell(sample, confidence_field))
                cells.append(FieldCell(sample, field.name, text, lacks_confidence))
    inputs: dict[str, dict[OutputField, HumanInput]] = {}
    for cell, draft in zip(cells, find_field_drafts(cells), strict=True):
        if not draft:
            inputs.setdefault(cell.sample.name, {})[editable_fields[cell.name]] = HumanInput(cell.text)
    for sample, corrections in zip(samples, find_field_corrections([s.image for s in samples]), strict=True):
        for name in corrections.keys() & editable_fields.keys():
            sample_inputs, field = inputs.setdefault(sample.name, {}), editable_fields[name]
            sample_inputs[field] = sample_inputs.get(field, HumanInput())._replace(correction=corrections[name])
    return dict(inputs)


def attach_annotations(row: Caption, computed: Annotations, inputs: HumanInputs) -> Caption:
    """Return `row` with the `computed` values, except for those that `inputs` replace."""
    annotations: dict[OutputField, FieldValue] = dict(computed)
    human_fields: dict[OutputField, tuple[FieldValue, ...]] = {}
    for field, human_input in inputs.items():
        if human_input.text is None:
            continue
        annotations[field] = field.decode_cell(human_input.text)
        for detail in computed:
            if detail.detail_of == field.name:
                annotations[detail] = 1.0 if detail.value_type is float else detail.value_type()
        correction = human_input.correction if human_input.is_corrected else None
        rejected_texts = (*correction.replaced_texts, *correction.rejected_drafts) if correction else ()
        human_fields[field] = tuple(map(field.decode_cell, rejected_texts))
    return replace(row, annotations=annotations, human_fields=human_fields)


def _get_cell(sample: Sample, field: OutputField) -> str:
    return (find_cell(sample.fields, field.name) or "").strip()
