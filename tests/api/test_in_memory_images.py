import numpy as np
import pytest
import torch
from PIL import Image

import cutline


@pytest.mark.parametrize("kind", ["array", "tensor", "bytes"])
def test_an_image_in_memory_gives_the_results_of_its_file(kind, trained_directory, tiny_siglip, squares_table):
    path = squares_table.parent / "001.png"
    array = np.array(Image.open(path))
    image = {"array": array, "tensor": torch.from_numpy(array).permute(2, 0, 1) / 255, "bytes": path.read_bytes()}[kind]
    model = cutline.load(trained_directory)
    assert [row.caption for row in model.caption(image)] == [row.caption for row in model.caption(path)]
    assert cutline.explain(image, model=model).text == cutline.explain(path, model=model).text
    assert cutline.search(squares_table.parent, like=image, model=tiny_siglip, top=1)[0].image == path.name
