"""The schema of a chat completion, and the conversion of a chat model's reply to a plain-text candidate."""

import re
from itertools import accumulate
from math import log
from statistics import fmean
from typing import Annotated

from markdown_it import MarkdownIt
from msgspec import Meta, Struct

from cutline.generation.config import UNKNOWN_CONFIDENCE, Candidate
from cutline.media.images import PictureError
from cutline.text.truncation import trim_incomplete_phrase

# A chat template may put the opening tag in the prompt, so a reply can contain only the closing tag.
_REASONING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>")
_REASONING_START = re.compile(r"<think(?:ing)?>|\[THINK\]|◁think▷|<\|channel\|?>")
_MARKUP_TOKEN = re.compile(r"</?answer>|<\|\w+\|>|<end_of_\w+>|[\x00-\x08\x0e-\x1f\x7f-\x9f]")
# CommonMark would parse "20*30*5 cm" as emphasis, and the date in "5. Mai" as a list marker.
_LITERAL_PUNCTUATION = re.compile(r"([0-9A-Za-z])(?=\*[0-9A-Za-z])|\A(?!1\.)(\d+)(?=\.)")
_PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|of course|okay)[,.!] )?(?:here(?: is|['\u2019]s) [^:.]{0,100}"
    r"\b(?:caption|description|sentence|alt.text)\b[^:.]{0,100}|(?:image )?(?:caption|description)|alt.text): ",
    re.IGNORECASE,
)
_REFUSAL = re.compile(
    r"(?:(?:I['\u2019]m |I am )?sorry|I apologi[sz]e|unfortunately),? (?:but )?(?:I|as an?)\b|I['\u2019]m sorry[.,]"
    r"|as an? (?:AI|(?:text-based|large language|language) (?:AI|model))\b"
    r"|I(?: can ?not| can['\u2019]t| won['\u2019]t| do not| don['\u2019]t|(?: am|['\u2019]m) (?:unable|not able) to) "
    r"(?:help|assist|comply|fulfill?|describe|provide|create|generate|write|identify|process|analy[sz]e|see|view)\b",
    re.IGNORECASE,
)
_QUOTATION_MARKS = '"“”„«»「」'
# A word with a colon before the quotation is a label, in any language.
_QUOTED_TEXT = re.compile(rf"(?:\w+ ?: )?[{_QUOTATION_MARKS}]([^{_QUOTATION_MARKS}]+)[{_QUOTATION_MARKS}]")
_MAX_REPLY_LENGTH = 100_000
# One line that starts with a letter and has no inline syntax. Parsing it would take a tenth of a request's CPU time.
_PLAIN_LINE = re.compile(r"[^\W\d_][^\\`*_\[<&\r\n]*")
_MARKDOWN = MarkdownIt("commonmark", {"html": False})


class UnusableReplyError(PictureError):
    """The request succeeded, but the model's reply contains no caption."""


class ContentPart(Struct):
    type: str = "text"
    text: str = ""


class Message(Struct):
    """Reasoning that the server has moved to `reasoning` or `reasoning_content` is ignored."""

    content: str | list[ContentPart] | None = None
    refusal: str | None = None


class TokenLogprob(Struct):
    token: str = ""
    logprob: float | None = None


class Logprobs(Struct):
    content: list[TokenLogprob] | None = None


class Choice(Struct):
    message: Message
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class Usage(Struct):
    prompt_tokens: int | None = None


class ChatCompletion(Struct):
    choices: Annotated[list[Choice], Meta(min_length=1)]
    model: str | None = None
    usage: Usage | None = None

    @property
    def prompt_token_count(self) -> int:
        """0 if the server does not report it."""
        return (self.usage and self.usage.prompt_tokens) or 0


def parse_candidate(choice: Choice) -> Candidate | UnusableReplyError:
    """Return the caption in `choice`, or the reason that it has none."""
    content, is_truncated = choice.message.content or "", choice.finish_reason == "length"
    if not isinstance(content, str):
        content = "".join(part.text for part in content if part.type == "text")
    if len(content) > _MAX_REPLY_LENGTH:
        return UnusableReplyError(f"the reply is longer than {_MAX_REPLY_LENGTH:,} characters")
    answer = _REASONING_START.split(_REASONING_END.split(content)[-1])[0].strip()
    text = _convert_to_plain_text(_MARKUP_TOKEN.sub("", answer))
    if choice.message.refusal or choice.finish_reason == "content_filter" or _REFUSAL.match(text):
        return UnusableReplyError(f"the model refused: {(choice.message.refusal or text or 'content filter')[:200]}")
    if preamble := _PREAMBLE.match(text):
        text = text[preamble.end() :]
    if quoted := _QUOTED_TEXT.fullmatch(text):
        text = quoted[1].strip()
    if not text:
        reason = "reached the token limit before it answered; disable reasoning on the server"
        return UnusableReplyError(f"the model {reason if is_truncated else 'wrote nothing'}")
    log_probability = _compute_mean_logprob((choice.logprobs and choice.logprobs.content) or [], answer)
    score = log(UNKNOWN_CONFIDENCE) if log_probability is None else log_probability
    return Candidate(trim_incomplete_phrase(text) if is_truncated else text, log_probability, score)


def _convert_to_plain_text(markdown: str) -> str:
    """Return one line. Headings are dropped unless there is no other text, and list items are separated by commas."""
    if _PLAIN_LINE.fullmatch(markdown):
        return " ".join(markdown.split())
    headings, blocks, is_previous_item = list[str](), list[str](), False
    tokens = _MARKDOWN.parse(_LITERAL_PUNCTUATION.sub(r"\1\2\\", markdown))
    for index, token in enumerate(tokens):
        if token.type in ("fence", "code_block"):
            blocks.append(token.content)
        elif token.type == "inline":
            text = "".join(" " if "break" in child.type else child.content for child in token.children or ())
            is_item = tokens[index - 2].type == "list_item_open"
            if is_item and is_previous_item and blocks[-1][-1:].isalnum():
                blocks[-1] += ","
            (headings if tokens[index - 1].type == "heading_open" else blocks).append(text)
            is_previous_item = is_item
    return " ".join(" ".join(blocks or headings).split())


def _compute_mean_logprob(tokens: list[TokenLogprob], answer: str) -> float | None:
    """Average over the tokens of `answer`, because some servers also list the tokens of the reasoning before it."""
    decoded_text = "".join(token.token for token in tokens)
    if (start := decoded_text.rfind(answer)) < 0:  # A token can hold part of a multibyte character.
        start = len(decoded_text) - len(answer)
    end_offsets = accumulate(len(token.token) for token in tokens)
    values = [
        min(token.logprob, 0.0)
        for token, end_offset in zip(tokens, end_offsets, strict=True)
        if end_offset > start and token.logprob is not None
    ]
    # If all values are 0, they were computed after greedy sampling and carry no information.
    return fmean(values) if any(values) else None
