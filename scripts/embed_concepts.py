"""Update the packaged embeddings after a change to `vision/concepts/vocabulary.txt` or to the default SigLIP model."""

from cutline.models.dual_encoder.embedder import ImageTextEmbedder
from cutline.runtime.config import detect_runtime
from cutline.vision.backbone import EncoderConfig
from cutline.vision.concepts.embeddings import EMBEDDINGS_PATH, save_embeddings
from cutline.vision.concepts.vocabulary import load_vocabulary

if __name__ == "__main__":
    phrases = sorted({phrase for concept in load_vocabulary() for phrase in concept.phrases})
    save_embeddings(EMBEDDINGS_PATH, phrases, ImageTextEmbedder(EncoderConfig(), detect_runtime()).embed_texts(phrases))
