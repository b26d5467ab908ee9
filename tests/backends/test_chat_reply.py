"""Chat replies become plain-text captions, or errors that name the cause."""

import msgspec
import pytest

from cutline.backends.chat_reply import Choice, parse_candidate
from cutline.media.images import PictureError


def parse_reply(content, finish_reason="stop", tokens=None, **message):
    logprobs = tokens and {"content": [{"token": token, "logprob": logprob} for token, logprob in tokens]}
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason, "logprobs": logprobs}
    return parse_candidate(msgspec.convert(choice, Choice))


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nIs it a cat? I can't see well.\n</think>\n\nA brown dog.",
        "The opening tag was in the prompt.</think>A brown dog.",
        "[THINK]Hm.[/THINK]A brown dog.",
        "<|channel>thought\nHm.<channel|>A brown dog.",
        "<think>Hm.</think><answer><|begin_of_box|>A brown dog.<|end_of_box|></answer>",
        "## Caption\n\nA **brown** *dog*.",
        "# A brown dog.",
        "```text\nA brown dog.\n```",
        "**Alt text:** “A brown dog.”",
        "Bildunterschrift: „A brown dog.“",
        'Sure! Here is a one-sentence caption for the image:\n\n> "A brown\ndog."',
        "1. A [brown](dog.html) `dog`.\x00",
        [{"type": "thinking", "thinking": []}, {"type": "text", "text": "A brown dog."}],
    ],
)
def test_reasoning_and_markup_are_removed(content):
    assert parse_reply(content, reasoning_content="Hm.").text == "A brown dog."


@pytest.mark.parametrize(
    "text",
    [
        "A 20*30*5 cm box named my_big_box, marked <fragile> & 5 * 3.",
        "1984. A street in Berlin.",
        '"I can\'t see you" is painted on a wall beside "Exit"',
        "Sorry! board game on a table.",
        "Here is a sign that reads: Closed.",
        "I Can't Believe It's Not Butter in a yellow tub.",
        "草の上を走る犬。",
    ],
)
def test_plain_text_is_unchanged(text):
    assert parse_reply(text).text == text


def test_list_items_are_separated():
    assert parse_reply("- dog\n- green grass\n- ball").text == "dog, green grass, ball"


def test_a_truncated_reply_ends_at_a_sentence():
    assert parse_reply("A dog runs. It has a", "length").text == "A dog runs."


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("I'm sorry, but I can't help with that.", {}, "refused"),
        ("I don\u2019t see any image attached.", {}, "refused"),
        ("As a text-based AI, I have no eyes.", {}, "refused"),
        (None, {"refusal": "No."}, "refused: No."),
        ("A person", {"finish_reason": "content_filter"}, "refused"),
        (" \n", {}, "wrote nothing"),
        (None, {}, "wrote nothing"),
        ("<think>First, the", {"finish_reason": "length"}, "token limit"),
        ("", {"finish_reason": "length", "reasoning": "First, the"}, "token limit"),
    ],
)
def test_a_reply_without_a_caption_is_an_error(content, options, expected):
    error = parse_reply(content, **options)
    assert isinstance(error, PictureError) and expected in str(error)


def test_the_log_probability_covers_only_the_answer():
    tokens = [("<think>", -9), ("A dog.", -9), ("</think>", -9), ("A", -1), (" dog.", -2), ("<|im_end|>", 0)]
    assert parse_reply("A dog.", tokens=tokens).log_probability == -1


@pytest.mark.parametrize("tokens", [None, [("A", 0), (" dog.", 0)], [("A dog.", None)]])
def test_uninformative_log_probabilities_are_unknown(tokens):
    assert parse_reply("A dog.", tokens=tokens).log_probability is None
