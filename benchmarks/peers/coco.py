"""pycocoevalcap, tuned: the tokenizer starts once, and METEOR's Java process runs concurrently."""

import contextlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


class Scorer:
    def __init__(self, meteor=True):
        self.meteor = Meteor() if meteor else None

    def __call__(self, candidates, references):
        """A caption and a list of references for each image, in one order."""
        groups = enumerate(zip(candidates, references, strict=True))
        tokens = PTBTokenizer().tokenize(
            {key: [{"caption": text} for text in (candidate, *others)] for key, (candidate, others) in groups}
        )
        pair = {key: texts[1:] for key, texts in tokens.items()}, {key: texts[:1] for key, texts in tokens.items()}
        with ThreadPoolExecutor(1) as pool, contextlib.redirect_stdout(io.StringIO()):
            pending = pool.submit(self.meteor.compute_score, *pair) if self.meteor else None
            scores = {
                "bleu_4": Bleu(4).compute_score(*pair)[0][3],
                "rouge_l": Rouge().compute_score(*pair)[0],
                "cider": Cider().compute_score(*pair)[0],
            }
            if pending:
                scores["meteor"] = pending.result()[0]
        return {name: 100 * float(value) for name, value in scores.items()}


def score(job):
    scorer = Scorer()

    def run(job):
        candidates, references = (json.loads(Path(file).read_bytes()) for file in job["files"])
        return {"output": scorer(candidates.values(), [references[key] for key in candidates])["cider"]}

    return run
