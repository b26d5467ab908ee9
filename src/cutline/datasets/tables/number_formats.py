"""Workbook values as their number format displays them (ECMA-376 part 1, 18.8.31), in the English locale."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|y+|m+|d+|h+|s+|[#0?]+ [#0?]+/[\d?]+|\.?[#0?][#0?,.]*(?:e[+-]0+)?|.',
    re.IGNORECASE,
)
_PLACEHOLDERS = re.compile(r"\.?[#0?]")
_ELAPSED = re.compile(r"\[(h+|m+|s+)]")
# Excel displays the built-in formats 14 and 22 in the reader's locale, which the file does not record.
_LOCALE_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DATE_CODES = {
    **{"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"},
    **{"mm": "%m", "dd": "%d", "hh": "%H", "ss": "%S"},
}
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)  # A double has up to 309 digits before the point.


def format_value(value: float | date | time | timedelta, number_format: str) -> str:
    """A format with conditions, such as `[<100]`, is treated as `General`."""
    sections = _parse_format(_LOCALE_FORMATS.get(number_format, number_format))
    if not isinstance(value, int | float):
        return _format_date(value, sections[0]).strip()
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    return "-" * (value < 0 and index == 0) + _format_number(abs(value), sections[index]).strip()


@lru_cache(256)
def _parse_format(number_format: str) -> list[list[str]]:
    """The tokens of each section: for positive numbers, negative numbers and zero."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall("General" if re.search(r"\[[<>=]", number_format) else number_format or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _format_literal(token: str) -> str:
    if token.startswith("[$"):  # A currency symbol and a locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # A color, or padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _format_number(value: float, tokens: list[str]) -> str:
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(2 * tokens.count("%"))
    patterns = [token for token in tokens if _PLACEHOLDERS.match(token)]
    digits = _format_digits(number, "".join(patterns))
    parts = []
    for token in reversed(tokens):  # Literals may divide the digits, as in 000-0000. The first group takes the excess.
        if _PLACEHOLDERS.match(token):
            width = len(patterns.pop())
            start = max(0, len(digits) - width) if patterns else 0
            parts.append(digits[start:])
            digits = digits[:start]
        else:
            parts.append(f"{number:f}" if token.lower() in ("general", "@") else _format_literal(token))
    return "".join(reversed(parts))


def _format_digits(number: Decimal, pattern: str) -> str:
    if "/" in pattern:
        denominator = pattern.partition("/")[2]
        base = int(denominator) if denominator.isdigit() else 0
        fraction = Fraction(number).limit_denominator(10 ** len(denominator) - 1)
        numerator, base = (round(number * base), base) if base else fraction.as_integer_ratio()
        whole, remainder = divmod(numerator, base or 1)
        return f"{whole or ''} {remainder}/{base}".strip() if remainder else str(whole)
    mantissa, _, exponent = pattern.lower().partition("e")
    integer_pattern, _, decimal_pattern = mantissa.rstrip(",").partition(".")
    if exponent:
        return f"{float(number):.{len(decimal_pattern)}E}"
    number = number.scaleb(-3 * (len(mantissa) - len(mantissa.rstrip(","))))  # Each trailing comma divides by 1,000.
    number = number.quantize(Decimal(1).scaleb(-len(decimal_pattern)), context=_ROUNDING)
    integer, _, decimals = format(number, ",f" if "," in integer_pattern else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(decimal_pattern.count("0"), "0")
    return integer.lstrip("0").zfill(integer_pattern.count("0")) + "." * bool(decimals) + decimals


def _format_date(value: date | time | timedelta, tokens: list[str]) -> str:
    if isinstance(value, timedelta):
        timestamp = datetime(1900, 1, 1) + value
    elif isinstance(value, time):
        timestamp = datetime.combine(date(1900, 1, 1), value)
    else:
        timestamp = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    units = {index: code.lstrip("[")[0] for index, code in enumerate(codes) if re.match(r"\[?[ymdhs]+]?$", code)}
    parts = []
    for index, (token, code) in enumerate(zip(tokens, codes, strict=True)):
        directive = _DATE_CODES.get(code * 2 if len(code) == 1 else code)
        if directive == "%m":  # After hours or before seconds, m means minutes.
            before, after = [u for i, u in units.items() if i < index], [u for i, u in units.items() if i > index]
            directive = "%M" if before[-1:] == ["h"] or after[:1] == ["s"] else directive
        elif directive == "%H" and "am/pm" in codes:
            directive = "%I"
        if directive:
            parts.append(timestamp.strftime(directive).removeprefix("0" * (len(code) == 1)))
        elif code == "am/pm":
            parts.append("AM" if timestamp.hour < 12 else "PM")
        elif _ELAPSED.fullmatch(code) and isinstance(value, timedelta):
            parts.append(str(value // timedelta(seconds={"h": 3600, "m": 60, "s": 1}[code[1]])).zfill(len(code) - 2))
        elif code.startswith(".0"):
            parts.append(timestamp.strftime(".%f")[: len(code)])
        else:
            parts.append(_format_literal(token))
    return "".join(parts)
