"""OCR on rendered pages, and on photos without text: python benchmarks/ocr.py DATA WORK [pages] [photos] --split test

Pages use the Latin text fonts under --fonts (default /usr/share/fonts) and sentences from Flickr8k. Each split has its
own random seed, sentences and photos. --count sets the number of pages of each kind. A word counts only if its case and
punctuation are right too.
"""

import json
import os
import random
import tempfile
import textwrap
import time
from collections import Counter
from difflib import SequenceMatcher
from pathlib import Path

from parts import print_row, run_parts
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from cutline.vision.ocr.reader import TextReader, join_lines

FONT_FAMILIES = ("DejaVu", "Inconsolata", "Lato", "Liberation", "OpenSans")
# Model-labelled from contact sheets: the indices, in name order, of the photos that show legible characters.
PHOTOS_WITH_TEXT = {
    "val": {1, 9, 16, 18, 22, 26, 37, 39, 45, 47, 50, 53, 64, 66, 68, 72, 73, 76, 93, 105, 112},
    "test": {20, 32, 33, 41, 53, 55, 56, 59, 66, 68, 108, 109, 111, 115, 117},
}


class PageRenderer:
    """Each `render_` method returns an image, and appends its words to `words` in reading order."""

    def __init__(self, seed, fonts, sentences, photos):
        self.random, self.fonts, self.sentences, self.photos = random.Random(seed), fonts, sentences, photos
        self.words = []

    def draw_text(self, image, position, text, font, color, anchor="la"):
        ImageDraw.Draw(image).text(position, text, color, font, anchor)
        self.words += text.split()

    def draw_paragraph(self, image, left, top, width, font, color, sentence_count):
        """Return the y coordinate below the paragraph."""
        text = " ".join(self.random.sample(self.sentences, sentence_count))
        for line in textwrap.wrap(text, int(0.85 * width * len(text) / font.getlength(text))):
            self.draw_text(image, (left, top), line, font, color)
            top += round(1.45 * font.size)
        return top + font.size

    def sample_phrase(self, word_count):
        words = [word for sentence in self.random.sample(self.sentences, 4) for word in sentence.split()]
        return " ".join(self.random.sample([word for word in words if word.isalpha() and len(word) > 2], word_count))

    def sample_price(self):
        return f"{self.random.uniform(0.5, 120):.2f}"

    def render_poster(self):
        """Centered lines in several fonts, over a tinted photo."""
        size = self.random.choice([(800, 1200), (1080, 1080), (1600, 900), (2000, 2800)])
        tint, color = self.random.choice(
            [("navy", "white"), ("black", "gold"), ("ivory", "darkred"), ("pink", "black")]
        )
        photo = ImageOps.fit(Image.open(self.random.choice(self.photos)).convert("RGB"), size)
        image, top = Image.blend(photo, Image.new("RGB", size, tint), self.random.uniform(0.5, 0.9)), 0.06 * size[1]
        date = (
            f"{self.random.randint(1, 28)} March {self.random.randint(1990, 2030)}, {self.random.randint(1, 11)}:30 pm"
        )
        lines = [self.sample_phrase(2).upper(), self.sample_phrase(3).title(), date, f"Tickets ${self.sample_price()}"]
        for text, fraction in zip([*lines, self.sample_phrase(7)], (0.14, 0.07, 0.045, 0.035, 0.018), strict=True):
            font = ImageFont.truetype(self.random.choice(self.fonts), round(fraction * size[1]))
            font = font.font_variant(size=int(font.size * min(1, 0.9 * size[0] / font.getlength(text))))
            self.draw_text(image, (size[0] / 2, top), text, font, color, "ma")
            top += 1.3 * font.size + self.random.uniform(0.01, 0.11) * size[1]
        return image

    def render_screenshot(self):
        """A menu bar, a heading, a sidebar and one or two columns."""
        (width, height), font_size = self.random.choice([((1280, 720), 13), ((1920, 1080), 16), ((2880, 1800), 28)])
        background, color = self.random.choice([("white", "#222"), ("#1e1e1e", "#ccc"), ("#f4f1ea", "#555")])
        image = Image.new("RGB", (width, height), background)
        font = ImageFont.truetype(self.random.choice(self.fonts), font_size)
        ImageDraw.Draw(image).rectangle((0, 0, width, 3 * font_size), "#2456a6")
        for index in range(4):
            self.draw_text(
                image, ((2 + 12 * index) * font_size, font_size), self.sample_phrase(1).title(), font, "white"
            )
        heading_font = font.font_variant(size=2 * font_size)
        self.draw_text(image, (2 * font_size, 5 * font_size), self.sample_phrase(5).capitalize(), heading_font, color)
        for index in range(5):
            position = 2 * font_size, (10 + 2.3 * index) * font_size
            self.draw_text(image, position, self.sample_phrase(1).title(), font, color)
        column_count = self.random.randint(1, 2)
        column_width = (width - 16 * font_size) / column_count
        for index in range(column_count):
            left, top = 15 * font_size + index * column_width, 10 * font_size
            for _ in range(2):
                top = self.draw_paragraph(image, left, top, column_width - 2 * font_size, font, color, 2)
        return image

    def render_long_screenshot(self):
        """A phone's scrolling capture: paragraphs between photos."""
        image, top = Image.new("RGB", (750, self.random.randint(5000, 8000)), "white"), 40
        font = ImageFont.truetype(self.random.choice(self.fonts), self.random.randint(22, 30))
        while top < image.height - 1300:
            top = self.draw_paragraph(image, 30, top, 690, font, "#111", 1)
            image.paste(Image.open(self.random.choice(self.photos)).resize((690, 900)), (30, top))
            top += 940
        return image

    def render_receipt(self):
        """Items and prices in faint print, photographed askew and out of focus."""
        item_count, size = self.random.randint(5, 14), self.random.randint(18, 28)
        font = ImageFont.truetype(self.random.choice(self.fonts), size)
        image = Image.new("RGB", (26 * size, round(1.4 * size * (item_count + 8))), "#f0eee6")
        color = (self.random.randint(20, 110),) * 3
        self.draw_text(image, (13 * size, size), self.sample_phrase(2).upper(), font, color, "ma")
        self.draw_text(image, (13 * size, 2.4 * size), f"Order #{self.random.randint(1000, 99999)}", font, color, "ma")
        items = [f"{self.random.randint(1, 9)} {self.sample_phrase(2).upper()}" for _ in range(item_count)]
        for index, item in enumerate([*items, "Tax", "TOTAL"], 4):
            self.draw_text(image, (size, 1.4 * size * index), item, font, color)
            self.draw_text(image, (25 * size, 1.4 * size * index), self.sample_price(), font, color, "ra")
        image = image.rotate(self.random.uniform(-5, 5), Image.Resampling.BICUBIC, expand=True, fillcolor="#6b5138")
        return image.filter(ImageFilter.GaussianBlur(self.random.uniform(0.3, 1)))


def load_split(arguments):
    """Return the split's name, its sentences, and its photos without text."""
    split, directory = arguments.split or "test", arguments.data / "flickr8k"
    entries = json.loads((directory / "dataset_flickr8k.json").read_bytes())["images"]
    entries = [entry for entry in entries if entry["split"] == split]
    sentences = [entry["sentences"][0]["raw"].replace(" .", ".").replace(" ,", ",") for entry in entries]
    photos = sorted(path for entry in entries if (path := directory / "full_size" / entry["filename"]).exists())
    return split, sentences, [path for index, path in enumerate(photos) if index not in PHOTOS_WITH_TEXT[split]]


def read_texts(paths):
    """Return each image's text, also saved in the work directory, and this process's CPU seconds per image."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CUTLINE_CACHE"] = cache
        reader, start = TextReader(), time.process_time()
        texts = [join_lines(lines) for lines in reader.read_lines(paths)]
        seconds = (time.process_time() - start) / len(paths)
    for path, text in zip(paths, texts, strict=True):
        Path(path.with_suffix(".txt").name).write_text(text)
    return texts, seconds


def measure_pages(arguments):
    split, sentences, photos = load_split(arguments)
    font_paths = sorted((arguments.fonts or Path("/usr/share/fonts")).rglob("*.[ot]tf"), key=lambda path: path.name)
    fonts = [path for path in font_paths if path.name.startswith(FONT_FAMILIES) and "Math" not in path.name]
    print(f"{len(fonts)} fonts\n| Pages | Words | Recall | Precision | Recall in order | CPU seconds per image |")
    for kind in ("poster", "screenshot", "long_screenshot", "receipt"):
        paths, expected_pages = [], []
        for index in range(arguments.count or 8):
            renderer = PageRenderer(f"{split} {kind} {index}", fonts, sentences, photos)
            paths.append(Path(f"{split}-{kind}-{index}.jpg"))
            getattr(renderer, f"render_{kind}")().save(paths[-1], quality=renderer.random.randint(60, 90))
            paths[-1].with_suffix(".expected").write_text(" ".join(renderer.words))
            expected_pages.append(renderer.words)
        texts, seconds = read_texts(paths)
        pairs = list(zip(expected_pages, map(str.split, texts), strict=True))
        expected_count, actual_count = (sum(map(len, pages)) for pages in zip(*pairs, strict=True))
        match_count = sum((Counter(expected) & Counter(actual)).total() for expected, actual in pairs)
        ordered_count = sum(
            block.size for pair in pairs for block in SequenceMatcher(None, *pair, autojunk=False).get_matching_blocks()
        )
        rates = match_count / expected_count, match_count / actual_count, ordered_count / expected_count
        print_row(kind, f"{expected_count} | {' | '.join(f'{rate:.1%}' for rate in rates)} | {seconds:.2f}")


def measure_photos(arguments):
    texts, seconds = read_texts(load_split(arguments)[2])
    print_row("Photos without text", f"{texts.count('')} of {len(texts)} empty | {seconds:.2f} CPU seconds per image")


if __name__ == "__main__":
    run_parts(__doc__, {"pages": measure_pages, "photos": measure_photos}, split=str, fonts=Path, count=int)
