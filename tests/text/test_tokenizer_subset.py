import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from cutline.models.dual_encoder.model import DEFAULT_DUAL_ENCODER
from cutline.runtime.hub import ModelRepository
from cutline.storage.cache import get_cache_directory
from cutline.text.tokenizer_subset import TokenizerSubsetBuilder

TEXTS = ["organic, woven", "ein geflochtener stuhl", "編んだ椅子", "кресло 🪑 \U000e0041", "aaaaaaaaa 1234.5", ""]


@pytest.fixture(scope="module")
def siglip_tokenizers():
    path = ModelRepository.resolve(DEFAULT_DUAL_ENCODER).fetch_file("tokenizer.json")
    return TokenizerSubsetBuilder(path), Tokenizer.from_file(str(path))


@given(st.lists(st.sampled_from(TEXTS) | st.text(max_size=12), max_size=4).map(" ".join))
def test_a_subset_gives_the_same_ids_as_the_full_tokenizer(siglip_tokenizers, text):
    builder, full_tokenizer = siglip_tokenizers
    for sample in (text, *TEXTS):
        if subset := builder.build_tokenizer([sample]):
            assert subset.encode(sample).ids == full_tokenizer.encode(sample).ids
        else:
            assert sample not in TEXTS


def test_added_tokens_need_the_full_tokenizer_and_a_corrupt_cache_entry_is_rebuilt(tiny_siglip, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path))
    path = tiny_siglip / "tokenizer.json"
    assert TokenizerSubsetBuilder(path).build_tokenizer(["a <pad>"]) is None
    (cache_path,) = get_cache_directory("tokenizers").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:-500])
    text = "two cats on a red mat"
    assert (
        TokenizerSubsetBuilder(path).build_tokenizer([text]).encode(text).ids
        == Tokenizer.from_file(str(path)).encode(text).ids
    )
