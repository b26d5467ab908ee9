"""Time captioning, indexing and training on a CUDA GPU, from JPEG files to results, against batched transformers.

    python benchmarks/gpu.py DATA_DIRECTORY [caption] [index] [fast] [adapt]

Both sides run the real architectures with the same random weights, so that every caption has the same number of tokens.
Every run reads new files, so no image's features are cached. The peer of `adapt` needs the package peft.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import tempfile
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from peers import DEFAULT_CAPTION_MODEL, ENCODER
from peers.on_gpu import SiglipPeer, SmolVLMPeer

import cutline
from cutline.models.dual_encoder.model import DualEncoder
from cutline.runtime.config import detect_runtime

BEAM_SIZE, TOKEN_COUNT = 3, 20


class Workspace:
    """Creates the inputs in a temporary directory."""

    def __init__(self, directory, arguments):
        self.directory, self.arguments = directory, arguments
        os.environ |= {"CUTLINE_CACHE": str(directory / "cache"), "CUTLINE_HOME": str(directory / "home")}
        coco_directory = arguments.data_directory / "coco"
        self.photos = [path.read_bytes() for path in sorted((coco_directory / "val2017").glob("*.jpg"))]
        annotations = json.loads((coco_directory / "captions_val2017.json").read_bytes())["annotations"]
        self.captions = sorted({annotation["caption"].strip() for annotation in annotations})

    def create_random_model(self, name, model_class):
        """Return a directory with the configs and the tokenizer of the model `name`, and random weights."""
        directory = self.directory / Path(name).name
        if not directory.exists():
            source = name if Path(name).is_dir() else snapshot_download(name, allow_patterns="*.json")
            shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors"))
            torch.manual_seed(0)
            with torch.device("cuda"):
                model_class.from_config(transformers.AutoConfig.from_pretrained(directory)).save_pretrained(directory)
        return str(directory)

    def scale_count(self, image_count):
        return max(1, round(image_count * self.arguments.scale))

    def create_smolvlm(self):
        return self.create_random_model(self.arguments.caption_model, transformers.AutoModelForImageTextToText)

    def create_siglip(self):
        return self.create_random_model(self.arguments.encoder, transformers.AutoModel)

    def measure_seconds(self, run, image_count, repeat_count=None):
        """Return the median time of `run(paths)`, where `paths` are all the files of a new directory."""
        durations = []
        for _ in range(repeat_count or self.arguments.repeat_count):
            with tempfile.TemporaryDirectory(dir=self.directory) as directory:
                paths = [Path(directory, f"{index:05}.jpg") for index in range(image_count)]
                for index, path in enumerate(paths):  # A decoder ignores the suffix, which makes the content unique.
                    path.write_bytes(self.photos[index % len(self.photos)] + uuid.uuid4().bytes)
                shutil.rmtree(self.directory / "cache" / "words", ignore_errors=True)
                start_time = time.perf_counter()
                run(paths)
                torch.cuda.synchronize()
                durations.append(time.perf_counter() - start_time)
        return statistics.median(durations)

    def compare(self, title, image_count, run_cutline, run_peer, peer_batch_sizes):
        """Print both sides' times after a warm-up. The peer runs at the fastest of `peer_batch_sizes`."""

        def measure_peer(batch_size, repeat_count=None):
            return self.measure_seconds(partial(run_peer, batch_size=batch_size), image_count, repeat_count)

        self.measure_seconds(run_cutline, image_count, 1)
        for batch_size in peer_batch_sizes:
            measure_peer(batch_size, 1)
        seconds = self.measure_seconds(run_cutline, image_count)
        peer_seconds, batch_size = min((measure_peer(size), size) for size in peer_batch_sizes)
        print(
            f"{title}, {image_count:,} images: Cutline {seconds:.3f} s, transformers {peer_seconds:.3f} s "
            f"at batch size {batch_size}, speedup {peer_seconds / seconds:.2f}",
            flush=True,
        )
        return seconds


def benchmark_captioning(workspace):
    directory = workspace.create_smolvlm()
    model, peer = cutline.load(directory, device="cuda"), SmolVLMPeer(directory, BEAM_SIZE, TOKEN_COUNT)
    model.backend.decoding = replace(model.backend.decoding, beam=BEAM_SIZE, max_tokens=TOKEN_COUNT)

    def run_cutline(paths):
        assert model.caption(paths[0].parent).done == len(paths)

    workspace.compare("caption", 1, run_cutline, peer.caption_images, [32])
    workspace.compare("caption", workspace.scale_count(4096), run_cutline, peer.caption_images, [512, 1024])


def benchmark_indexing(workspace):
    directory, image_count = workspace.create_siglip(), workspace.scale_count(8192)
    model, peer = DualEncoder(directory, detect_runtime("cuda")), SiglipPeer(directory)

    def run_cutline(paths):
        assert len(cutline.Library(paths[0].parent, model=model)) == len(paths)

    seconds = workspace.compare("index", image_count, run_cutline, peer.embed_images, [64, 256])
    network = model.embedder.backbone.build_network().to("cuda", torch.float16)
    pixels = torch.randint(256, (256, 224, 224, 3), dtype=torch.uint8, device="cuda")
    with torch.inference_mode():
        encoder_seconds = workspace.measure_seconds(lambda _: [network(pixels) for _ in range(image_count // 256)], 0)
    print(f"index: the encoder alone takes {encoder_seconds:.3f} s, so {encoder_seconds / seconds:.0%} of its rate")


def compare_training(workspace, recipe, settings, train_peer, image_count, captions_per_image):
    """Both sides load the pretrained model, encode the images and train. The last tenth is for validation."""
    generator, train_count = random.Random(0), image_count * 9 // 10
    texts = [generator.sample(workspace.captions, captions_per_image) for _ in range(image_count)]

    def run_cutline(paths):
        rows = [
            {"image": path.name, "caption": text, "split": "train" if index < train_count else "val"}
            for index, path in enumerate(paths)
            for text in texts[index]
        ]
        table = paths[0].with_name("captions.jsonl")
        table.write_text("\n".join(map(json.dumps, rows)))
        output_directory = workspace.directory / uuid.uuid4().hex
        cutline.train(table, output_directory, recipe=recipe, set=settings | {"comparison.pictures": 0}, device="cuda")

    run_peer = partial(train_peer, texts=texts, train_count=train_count, epochs=settings["training.epochs"])
    workspace.compare(f"train {recipe}", image_count, run_cutline, run_peer, [settings["training.batch"]])


def benchmark_fast_training(workspace):
    directory = workspace.create_siglip()
    settings = {"encoder.model": directory, "training.epochs": 10, "training.batch": 32}
    compare_training(workspace, "fast", settings, SiglipPeer(directory).train_decoder, workspace.scale_count(4000), 5)


def benchmark_lora_training(workspace):
    directory = workspace.create_smolvlm()
    settings = {"base.model": directory, "training.epochs": 2, "training.batch": 4, "decoding.max_tokens": TOKEN_COUNT}
    peer = SmolVLMPeer(directory, BEAM_SIZE, TOKEN_COUNT)
    compare_training(workspace, "adapt", settings, peer.train_adapters, workspace.scale_count(400), 1)


BENCHMARKS = {
    "caption": benchmark_captioning,
    "index": benchmark_indexing,
    "fast": benchmark_fast_training,
    "adapt": benchmark_lora_training,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS)
    parser.add_argument(
        "--caption-model", default=DEFAULT_CAPTION_MODEL, help="a hub id, or a directory with its JSON files"
    )
    parser.add_argument("--encoder", default=ENCODER, help="a hub id, or a directory with its JSON files")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the image counts")
    parser.add_argument("--repeat-count", type=int, default=3, help="the number of timed runs, whose median is printed")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {versions}")
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory), arguments)
        for name in arguments.benchmarks or BENCHMARKS:
            BENCHMARKS[name](workspace)


if __name__ == "__main__":
    os.environ["CUTLINE_PRESET"] = "brief"  # benchmarks/presets.py measures the verified presets.
    main()
