"""Penn Treebank (PTB) tokenization, lowercased and without punctuation, as in the COCO caption evaluation.

Every rule is tried at each position. The longest match wins, and the earlier rule wins a tie. A rule's first group is
its token; the rest of the match is trailing context, which counts toward the length and is then scanned again. A
character that no rule matches is dropped. The quirks are those of Stanford's tokenizer 3.4.1, on which published scores
depend.
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache

_APOSTROPHE = "(?:['\x92\u2019]|&apos;)"
_ANY_APOSTROPHE = "(?:['`\x91\x92\u2018\u2019\u201b]|&apos;)"
# Numerals that Python's \w matches as letters, and code points beyond Java's 16-bit characters.
_NOT_LETTERS = (
    "_\xb2\xb3\xb9\xbc-\xbe\u2070\u2074-\u2089\u2150-\u2182\u2185-\u2bff\u3007\u3192-\u32bf\U00010000-\U0010ffff"
)
_LETTER = rf"[^\W\d{_NOT_LETTERS}]"
_ALPHANUMERIC = rf"[^\W{_NOT_LETTERS}]"
# Accents, vowel signs and the soft hyphen.
_MARK = (
    "(?:[\xad\u02c2-\u036f\u0384\u0385\u0483-\u0487\u055a-\u055f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    "\u0615-\u061a\u064b-\u065e\u0670\u06d6-\u06ed\u0730-\u074c\u07a6-\u07b0\u0900-\u0903\u093c-\u0955\u0962\u0963"
    "\u0981-\u0983\u09bc-\u09e3\u0a01-\u0a03\u0a3c-\u0a4f\u0a81-\u0a83\u0abc-\u0acf\u0b82\u0bbe-\u0bcd\u0c01-\u0c03"
    "\u0c3e-\u0c56\u0d3e-\u0d48\u0e31-\u0e3a\u0e47-\u0e4e\u0eb1-\u0ecd]|&[aeiouAEIOU](?:acute|grave|uml);)"
)
_SYMBOL = (
    "[%&+<=>\\\\/^|~\xa1\xa5-\xa9\xac\xae-\xb4\xb6-\xb9\xbf\xd7\xf7\u037e\u0387\u0589\u05be\u05c0\u05c3\u05c6\u05f3"
    "\u05f4\u0600-\u0603\u0606-\u060c\u061b\u061e\u061f\u066a\u066d\u06d4\u0964\u0965\u0e3f\u0e4f\u2016\u2017"
    "\u2020-\u2023\u2030-\u2038\u203b\u203e-\u2042\u2044\u207a-\u207e\u208a-\u208e\u20a4\u2100-\u214f\u2155-\u215e"
    "\u2190-\u2bff\u3001\u3002\u3012\u30fb\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65\uffe0\uffe1\uffe5\uffe6]"
)
_SPACE = "[ \t\n\xa0\u2000-\u200a\u3000]"
_STEM = f"(?:{_LETTER}|{_MARK})(?>{_ALPHANUMERIC}|{_MARK})*"
_WORD = f"{_STEM}(?:[.!?]{_STEM})*"
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NEGATION = f"[nN]{_ANY_APOSTROPHE}[tT]"
_COMPOUND_PART = f"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALPHANUMERIC})?{_ALPHANUMERIC}+"
_COMPOUND = f"{_COMPOUND_PART}(?:[-_\u058a\u2010\u2011]{_COMPOUND_PART})*"
_INITIALS = r"[A-Za-z](?:\.[A-Za-z])+"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]*+(?:-(?:{_INITIALS}\.|[A-Za-z0-9\xad]+))+"
_COMPANY_NAME = r"[A-Z]+(?:(?:(?i:&amp;)|[+&])[A-Z]+)+"
_ALTERNATIVE = "[A-Za-z0-9]+(?:-[A-Za-z]+){0,2}"
_URL_PATH = r"""[^ \t\n"<>|()]+[^ \t\n"<>|.!?(){},-]"""
_EMAIL_CLASS_PREFIX = r"""[^ \t\n"<>|(){}\xa0"""
_TAG_NAME = "[A-Za-z][A-Za-z0-9_:.-]*"
_TAG = rf"""<(?:[!?][A-Za-z-][^>\n]*|{_TAG_NAME}(?: +{_TAG_NAME}(?: *= *(?:'[^']*'|"[^"]*"))?)* */?|/{_TAG_NAME}) *>"""
_EYE = "[-^x=~<>']"

_TITLES = (
    r"a\.k\.a|adj|adm|adv|alex|assoc|asst|attys?|ave|brig|capt|cf|cie|cmdr|col|comdr|cpl|dept|det|drs?|elec|ens|ft|gen"
    "|govs?|hon|insp|invt|jos|lieut|lt|maj|messrs|mlle|mme|mrs?|ms|msgr|mt|natl|pfc|ph|pres|profs?|pvt|reps?|rev|sens?"
    "|sfc|sgt|spc|ste?|supts?|treas|vs|wm|m(?-i:[ft])g"
)
_ABBREVIATIONS = (
    r"al|ala|apr|ariz|assn|aug|bancorp|bhd|bldg|blvd|bros|calif|cos?|colo|conn|corp|ct|dak|dec|(?:ed|ph)\.d|esq|est|etc"
    "|ext|feb|fla|fri|ga|inc|ind|intl|jan|jr|jul|jun|kans?|ky|ltd|mar|md|mich|minn|mo|mont?|neb|nev|nov|oct|okla|penn"
    "|plc|rd|rt|sept?|seq|sq|sr|sys|tel|tenn|thu|thurs|tues?|univ|va|vt|wed|wisc?|wyo|pp?t(?-i:[ye])s?"
    "|(?-i:(?=[A-Z]))(?:ark|az|del|ill|la|mass|miss|ore|pa|tex|wash)"
)
_SENTENCE_STARTERS = (
    "(?=[A-Z])(?i:a|about|according|additionally|after|an|as|at|but|earlier|he|her|here|however|if|in|it|last|many|more"
    r"|m[rs]\.|now|once|one|other|our|she|since|so|some|such|that|the|their|then|there|these|they|this|we|when|while"
    "|what|yet|you)"
)
_FILE_EXTENSIONS = (
    "bat|bmp|c|cgi|class|cpp|dll|docx?|exe|gif|gz|h|html?|jar|java|jpe?g|mov|mp3|pdf|php|pl|png|ppt|ps|py|sql|tar|txt"
    "|wav|x|xml|zip"
)

_BRACKETS = {"(": "-lrb-", ")": "-rrb-"}
_SYMBOL_REPLACEMENTS = _BRACKETS | {
    "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-", "&amp;": "&", "&lt;": "<", "&gt;": ">",
    "¢": "cents", "£": "#", "¤": "$", "€": "$", "₠": "$", "\x80": "$",
    "¼": "1/4", "½": "1/2", "¾": "3/4", "\u2153": "1/3", "\u2154": "2/3",
}  # fmt: skip
_QUOTE_REPLACEMENTS = (
    dict.fromkeys(["\x92", "\u2019", "\u203a", "&apos;"], "'")
    | dict.fromkeys("\x91\u2018\u201b\u2039", "`")
    | dict.fromkeys("\x93\u201c«", "``")
    | dict.fromkeys("\x94\u201d»", "''")
)
# COCO's filter also lists the bracket tokens, but in uppercase, so they never match lowercased text.
_PUNCTUATION = frozenset(["", "''", "'", "``", "`", ".", "?", "!", ",", ":", "-", "--", "...", ";"])


def _create_replacer(replacements: dict[str, str]) -> Callable[[str], str]:
    pattern = re.compile("|".join(map(re.escape, replacements)))
    return lambda token: pattern.sub(lambda match: replacements[match[0]], token)


@cache
def _compile_rules() -> list[tuple[re.Pattern[str], Callable[[str], str]]]:
    """Return each rule's pattern and the function that normalizes its token."""
    identity, drop = str, lambda token: ""
    normalize_word, normalize_quote = (
        _create_replacer({"\xad": "", "&amp;": "&"}),
        _create_replacer(_QUOTE_REPLACEMENTS),
    )
    escape_spaces = _create_replacer(_BRACKETS | {" ": "\xa0"})
    rules: list[tuple[str, Callable[[str], str]]] = [
        (r"(?i)(c\+\+|[cf]#)", identity),
        (r"(?i)(can(?=not)|gon(?=na)|wan(?=na)|got(?=ta)|lem(?=me)|gim(?=me))(?:not|na|ta|me)", identity),
        (f"({_TAG})", _create_replacer({" ": "\xa0"})),
        ("(?i)(&(?:md|mdash|ndash|nbsp|quot);)", drop),
        (f"(?i)({'|'.join(map(re.escape, _SYMBOL_REPLACEMENTS))})", _create_replacer(_SYMBOL_REPLACEMENTS)),
        ("(?i)(&(?:HT|TL|UR|LR|QC|QL|QR|odq|cdq|#[0-9]+);)", identity),
        # Words, and splits at apostrophes.
        (f"({_WORD}){_CLITIC}", normalize_word),
        (f"([A-Za-z\xad]*[A-MO-Za-mo-z]\xad*){_NEGATION}", normalize_word),
        (f"({_WORD})", normalize_word),
        (
            f"(?i)({_APOSTROPHE}(?:n{_APOSTROPHE}?|em|[2-9]0s|till?|cause)|(?:[ldj]|dunkin|somethin|ol){_APOSTROPHE})",
            identity,
        ),
        (f"([A-HJ-XZn]{_ANY_APOSTROPHE}{_LETTER}{{2,}})", identity),
        (f"({_LETTER}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_LETTER}*)", identity),
        (rf"(?i)(cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l|o{_ANY_APOSTROPHE}o)", identity),
        (f"([yY]{_APOSTROPHE}){_LETTER}", identity),
        # URLs, email addresses, mentions and hashtags.
        (r"""((?i:https?)://[^ \t\n"<>|(){}]+[^ \t\n"<>|.!?(){},-])""", identity),
        (rf"""((?i:www)\.(?:[^ \t\n"<>|.!?(){{}},]+\.)+[a-zA-Z]{{2,4}}(?:/{_URL_PATH})?)""", identity),
        (rf"""((?:[^ \t\n"`'<>|.!?(){{}}$,-_]+\.)+(?i:com|net|org|edu)(?:/{_URL_PATH})?)""", identity),
        (
            rf"((?:<|&lt;)?[a-zA-Z0-9]{_EMAIL_CLASS_PREFIX}]*@(?:{_EMAIL_CLASS_PREFIX}.]+\.)*{_EMAIL_CLASS_PREFIX}.]+>?)",
            identity,
        ),
        (f"(@[a-zA-Z_][a-zA-Z_0-9]*|#(?:{_LETTER}|{_MARK})+)", identity),
        (f"({_CLITIC})[^A-Za-z]", normalize_quote),
        (f"({_NEGATION})[^A-Za-z]", normalize_quote),
        ("(?i)('t)(?:is|was)", identity),
        # Numbers.
        (r"(\d{1,2}[-/]\d{1,2}[-/]\d{2,4})", identity),
        (r"([-+]?(?:\d*(?:[.:,\xad\u066b\u066c]\d+)+|\d+))", normalize_word),
        ("([\u207a\u207b\u208a\u208b]?(?:[\u2070\xb9\xb2\xb3\u2074-\u2079]+|[\u2080-\u2089]+))", identity),
        (r"((?:\d{1,4}[- \xa0])?\d{1,4}(?:\\?/|\u2044)\d{1,4})", escape_spaces),
        (
            f"(?i)(-(?:[lr][rcs]b)-|(?:pro|anti)-|s(?:&|&amp;)(?:p-500|ls)|cap{_APOSTROPHE}n|c{_APOSTROPHE}est)",
            normalize_word,
        ),
        (rf"({_ALTERNATIVE}(?:\\?/{_ALTERNATIVE}){{1,2}})", identity),
        (r"([A-Z]*\$|#+)", identity),
        # Periods that are part of a token.
        (rf"((?i:{_ABBREVIATIONS})\.)(?s:..)", identity),
        (rf"([A-Za-z])\.{_SPACE}+(?:{_SENTENCE_STARTERS}|{_TAG}){_SPACE}", identity),
        (rf"((?:{_INITIALS}|[A-Za-z]|(?i:{_TITLES}))\.)", identity),
        (rf"((?i:art|ca|figs?|nos?|op|pp|prop)\.){_SPACE}?\d", identity),
        (f"({_APOSTROPHE}[0-9][0-9]){_SPACE}", identity),
        (rf"((?:{_ALPHANUMERIC}+\.)+(?i:{_FILE_EXTENSIONS}))(?:{_SPACE}|[.?!,])", identity),
        (rf"((?:{_WORD}|{_COMPOUND}|{_DOTTED_COMPOUND}|{_COMPANY_NAME})\.)[,;:\u3001]", normalize_word),
        # Telephone numbers.
        (
            r"((?:\([0-9]{2,3}\)[ \xa0]?|\+{0,2}(?:[0-9]{2,4}[- \xa0]){1,2})[0-9]{3,4}[- \xa0]?[0-9]{3,5})",
            escape_spaces,
        ),
        (r"((?:\+{0,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5})", identity),
        # Emoticons.
        (r"([<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]])[^A-Za-z0-9]", escape_spaces),
        (rf"({_EYE}_{_EYE}|\({_EYE}[_.]?{_EYE}\)|\([\^x=~<>']-[\^x=~<>'`]\))", escape_spaces),
        # Compounds and punctuation.
        (r"(\.{3,5}|(?:\.[ \xa0]){2,4}\.|-{2,4}(?!-))", drop),
        (r"(-+|@+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>)", identity),
        (f"({_DOTTED_COMPOUND})", normalize_word),
        (f"({_COMPOUND})", identity),
        (f"({_COMPANY_NAME})", normalize_word),
        ("(')[A-Za-z][^ \t\n\xa0]", drop),
        (f"({_CLITIC})", normalize_quote),
        ("(''|&apos;|[`\x91-\x94\u2018-\u201f\u2039\u203a«»]{1,2})", normalize_quote),
        (f"({_SYMBOL})", identity),
    ]
    return [(re.compile(pattern), normalize) for pattern, normalize in rules]


# A space that no rule matches across. The segments between such spaces repeat, so their tokens are cached.
_SEGMENT_BOUNDARY = re.compile(r" (?:(?<![\d).\s] )|(?<=[\d)] )(?!\d))")
_SIMPLE_WORD = re.compile(r"(?!(?i:cannot|gonna|wanna|gotta|lemme|gimme))[A-Za-z]+")
# Stanford's tokenizer reads captions as lines of one file, so the next caption determines whether "the letter B." keeps
# its period. Here each caption is tokenized as if the next one began with "A", as most do.
_NEXT_LINE = "\nA "
# Some rules scan to the next space before they fail. Without a limit, that is quadratic in a text without spaces.
MAX_TOKEN_LENGTH = 2_000


def tokenize_ptb(text: str) -> str:
    """Return the tokens of `text`, joined by spaces."""
    text = " ".join(text.splitlines())
    segments = [text] if "<" in text else _SEGMENT_BOUNDARY.split(text)
    return " ".join(filter(None, map(_tokenize_segment, segments)))


@lru_cache(maxsize=1 << 17)
def _tokenize_segment(segment: str) -> str:
    if _SIMPLE_WORD.fullmatch(segment):
        return segment.lower()
    tokens, position, text = [], 0, segment + _NEXT_LINE
    while position < len(segment):
        match_end, token, token_end = position, "", position + 1
        for pattern, normalize in _compile_rules():
            if (match := pattern.match(text, position, position + MAX_TOKEN_LENGTH)) and match.end() > match_end:
                match_end, token, token_end = match.end(), normalize(match[1].lower()), match.end(1)
        position = token_end
        if token not in _PUNCTUATION:
            tokens.append(token)
    return " ".join(tokens)
