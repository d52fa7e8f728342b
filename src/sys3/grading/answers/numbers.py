"""Reads and compares numbers exactly, with their separators, fractions, words, currencies and units."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

DECIMAL_COMMA_LANGUAGES = frozenset({"vi", "de", "es", "fr", "id", "it", "nl", "pl", "pt", "ru", "tr"})

_CODES = {"english": "en", "eng": "en", "vietnamese": "vi", "vie": "vi", "vn": "vi", "tiếng việt": "vi"}
_VIETNAMESE_SIGN = re.compile(r"[ăđơư\u1ea0-\u1ef9]|bao nhiêu|\b(?:tính|tìm|là|và|có)\b")


def language_of(named: str | None, text: str) -> str:
    """The code of the language named. With none named: vi for text spelt like Vietnamese, else en."""
    if named:
        name = unicodedata.normalize("NFC", named).strip().lower()
        return _CODES.get(name) or name.replace("_", "-").partition("-")[0]
    if text.isascii():
        return "en"
    sample = unicodedata.normalize("NFC", text[:2000]).lower()
    # A share, so that a Vietnamese name does not turn an English question.
    signs, words = len(_VIETNAMESE_SIGN.findall(sample)), len(re.findall(r"[^\W\d]{2,}", sample))
    return "vi" if 5 * signs >= words > 0 else "en"


SCALES = {
    **dict.fromkeys(["hundred", "trăm"], 10**2),
    **dict.fromkeys(["thousand", "nghìn", "ngàn"], 10**3),
    **dict.fromkeys(["million", "triệu"], 10**6),
    **dict.fromkeys(["billion", "tỷ", "tỉ"], 10**9),
    "trillion": 10**12,
}
_UP_TO_NINETEEN = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_UP_TO_NINETEEN.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
_BELOW_100 = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{'|'.join(_UP_TO_NINETEEN.split()[1:10])}))?"
    rf"|{_UP_TO_NINETEEN.replace(' ', '|')})\b"
)
_FIRST_TO_TWELFTH = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
ORDINALS = {word: value for value, word in enumerate(_FIRST_TO_TWELFTH.split(), 1)}
_PARTS = {"half": 2, "quarter": 4} | {word: value for word, value in ORDINALS.items() if value > 2}
FRACTION_IN_WORDS = rf"(?P<count>an?|{'|'.join(_UP_TO_NINETEEN.split())})[ -](?P<part>{'|'.join(_PARTS)})s?\b"
NUMBER_IN_WORDS = re.compile(
    rf"\b(?:{FRACTION_IN_WORDS}(?! (?!of )[a-z])"  # unlike "a third box"
    rf"|(?:{_BELOW_100}|(?<!half )a(?= (?:{'|'.join(SCALES)})))"
    rf"(?:(?: (?:{'|'.join(SCALES)}))+(?:,? (?:and )?{_BELOW_100})?)*+(?!-| (?:{'|'.join(_PARTS)}|point)s?\b)"
    rf"|(?<!-)(?<!one )(?<!per )(?<!\ba )(?:(?:{_TENS.replace(' ', '|')})-)?"
    rf"(?:{'|'.join(ORDINALS)})(?= place\b|\**(?:[.\n]|$)))",
    re.IGNORECASE,
)

_UNIT_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre mét, km kilometer kilometre, inch inches, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram kilo, yến, tạ, tonne ton tấn, oz ounce, "
    "lb pound £, ml milliliter millilitre, l liter litre lít, qt quart, gal gallon, s sec second giây, "
    "min minute phút, h hr hour giờ, day ngày, week tuần, month tháng, year yr năm, cent, $ dollar usd, "
    "€ euro eur, ₫ đ đồng vnd vnđ, % percent, ° degree độ, celsius c, fahrenheit f, kelvin k, newton n, "
    "joule j, watt w, volt v, hz hertz, ms millisecond, mol mole, cal calorie, Pa pascal, kW kilowatt, "
    "kJ kilojoule, KB kilobyte, MB megabyte, GB gigabyte, TB terabyte"
)
UNIT_NAMES = {word: words.split()[0] for words in _UNIT_SPELLINGS.split(", ") for word in words.split()}
"""Each spelling of a unit of measure, and the one name that it is compared by."""
_UNIT_SIZES = [
    {"mm": 1, "cm": 10, "m": 1000, "km": 10**6},
    {"inch": 1, "ft": 12, "yd": 36, "mi": 63360},
    {"mg": 1, "g": 1000, "kg": 10**6},
    {"oz": 1, "lb": 16},
    {"ml": 1, "l": 1000},
    {"s": 1, "min": 60, "h": 3600, "day": 86400, "week": 604800},
    {"month": 1, "year": 12},
    {"cent": 1, "$": 100},
]
MEASURE = rf"(?:{'|'.join(word for word in UNIT_NAMES if word.isalpha())})s?\b"
_UNIT_REWRITES = [
    (r"(?i)\b(?:(?:square|cubic) )?units?\b|\b(?:per|of|an?|the|US|st|nd|rd|th)\b", ""),
    (r"(?i)per cent|phần trăm", "%"),
    (r"\bmph\b", "mi h"),
    (r"\bkph\b", "km h"),
    (r"^ ?in\b|^\"", "inch"),
    (r"^'", "ft"),
    (r"(?i)\b(?:square|sq)\b", "2"),
    (r"(?i)\bcubic\b", "3"),
]

_DIGITS = r"(?:\d{1,3}(?:[ ]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)*|\.\d+)"
_SCALE = rf"(?:{'|'.join(SCALES)})\b"
_CURRENCY = r"[$€£¥₫₹]"
NUMBER = re.compile(
    rf"""(?=[-\d.\\ânm]|{_CURRENCY})  # only for speed
    (?P<sign>(?:-|^-[ ]|âm[ ]|(?:negative|minus)[ ])(?:{_CURRENCY}[ ]?)?|{_CURRENCY}[ ]?-)?
    (?:
        (?:(?P<whole>\d+)(?:[ ]?(?=\\frac)|[ ](?=\d+/\d)))?
        (?: \\frac\{{(?P<top>-?{_DIGITS})\}}\{{(?P<bottom>-?{_DIGITS})\}}
          | (?P<over>{_DIGITS})[ ]?/[ ]?(?P<under>{_DIGITS}) )
      | (?P<digits>{_DIGITS})
        (?: e(?P<exponent>[-+]?\d{{1,3}})(?!\d)
          | [ ]?[*x][ ]?10\^\{{?(?P<power>-?\d{{1,3}})(?!\d)\}}? )?
    )
    (?P<scales>(?:
        [ ]?{_SCALE} (?: [ ]rưỡi | [ ]{_DIGITS}(?=[ ]?{_SCALE}) | [ ]\d{{1,3}}(?![.,]?\d) )?
    ){{0,4}})
    """,
    re.VERBOSE | re.IGNORECASE,
)
FRACTION = re.compile(r"-?(?:\\frac\{-?)?([\d.]+)(?:\}\{| ?/ ?)([\d.]+)\}?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?")

_SHORT_UNITS = r"(?:[kcdm]?m|[km]?g|m?l|ha|h|s|đ|đồng|vn[dđ]|usd|st|nd|rd|th|am|pm|mph|ft)"
_WORD = r"[^\W\d_]+(?:(?<=m)[23]|\^\{?[23]\}?)?"
UNIT = re.compile(
    rf"""(?: ["'](?![a-z]) | [ ]?(?:[%°]|{_CURRENCY})[CF]? | [ ]?{_SHORT_UNITS}(?:\^?\{{?[23]\}}?)?(?!\w)
           | [ ](?-i:[NJWVK])\b | (?=[^\W\d_]{{5}}){_WORD}
           | [ ]\(?(?=[^\W\d_]-?[^\W\d_]{{2}}|[^\W\d_]{{2}}|[^\W\x00-\x7f]){_WORD}
           | [ ]?(?=[\u3040-\u9fff]){_WORD} | (?=/[^\W\d_]{{2}}) )
        (?: [ /'.-]{{1,2}}\(?{_WORD} )*\)?""",
    re.VERBOSE | re.IGNORECASE,
)
PERCENT = re.compile(r"\s*(?:%|per ?cent|phần trăm)", re.IGNORECASE)
NOT_A_UNIT = (
    r"squared|cubed|to the power|below zero|halves|thirds"
    r"|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand)ths"
)
"""Words that stand where a unit would, but change the number."""
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|hoặc|not|không|between|pi|sqrt|sin|cos|tan|log|ln"
    rf"|factorial|plus|minus|and a half|rưỡi)\b|than \$?$|^ ?(?:{NOT_A_UNIT})\b|π",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    rf"(?:[^\W\d_]{{2,}}:? |a )*(?:[^\W\d]\w{{0,20}} ?= ?)?(?:[≈~]|(?<![^\W\d] )\+)? ?(?:(?:US)?{_CURRENCY} ?(?!-))?",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Quantity:
    values: frozenset[Fraction]
    """Two where the spelling is ambiguous, as 3,125 is in Vietnamese."""
    percent: bool
    scale: str | None
    """The scale word of a number that has exactly one, as 5 million does."""
    written: str
    """The number alone, as it was written."""
    before: str
    """The text before the number, such as "about $"."""
    after: str
    """The text after the number, such as " km/h"."""

    @property
    def unit(self) -> frozenset[str]:
        """Its currency and the words after it, each under one name: $5 a day gives $ and day."""
        text = self.after
        for pattern, replacement in _UNIT_REWRITES if text else ():
            text = re.sub(pattern, replacement, text)
        words = re.findall(_CURRENCY, self.before + self.written)
        return frozenset(map(unit_name, words + re.findall(rf"{_CURRENCY}|[%°23]|[^\W\d_]+", text)))


def unit_name(word: str) -> str:
    """The same for `Kilograms` and `kg`, and for `box` and `boxes`. Case tells mW from MW."""
    singular = word.lower().removesuffix("s") if len(word) > 2 else word.lower()
    other = word if len(word) <= 2 else re.sub(r"(?:ie|e|y)$", "", singular)
    return UNIT_NAMES.get(word.lower()) or UNIT_NAMES.get(singular) or other


def in_digits(number_in_words: re.Match[str]) -> str:
    if part := number_in_words["part"]:
        return f"{_NUMBER_WORDS.get(number_in_words['count'].lower(), 1)}/{_PARTS[part.lower()]}"
    total = group = 0
    for word in re.findall(r"\w+", number_in_words[0].lower()):
        group = group * SCALES.get(word, 1) + _NUMBER_WORDS.get(word, ORDINALS.get(word, int(word == "a")))
        if SCALES.get(word, 0) > 100:
            total, group = total + group, 0
    return str(total + group)


def _readings(written: str, lang: str) -> list[Fraction]:
    """What digits with separators can mean. 1.250 is 1.25 in English, and 1250 in Vietnamese."""
    sign = -1 if written.startswith("-") else 1
    digits = written.lstrip("-").replace(" ", "")
    marks = digits.count(".") + digits.count(",")
    comma_is_decimal = lang in DECIMAL_COMMA_LANGUAGES or " " in written
    readings = []
    grouped = _GROUPED.fullmatch(digits) if " " not in written else None
    if grouped and (marks > 1 or comma_is_decimal or "," in digits):
        readings.append(digits.replace(grouped["mark"], "").replace(",", "."))
        # Nobody pads a decimal to 70.000, but 3,125 may well be three and an eighth.
        if marks == 1 and comma_is_decimal and not digits.endswith("0"):
            readings.append(digits.replace(",", "."))
    elif marks == 0 or (marks == 1 and (comma_is_decimal or "." in digits)):
        readings.append(digits.replace(",", "."))
    return [sign * Fraction(reading) for reading in readings]


def _scaled(value: Fraction, words: list[str], lang: str) -> Fraction:
    """Adds up 1 triệu 200 nghìn, 2 triệu rưỡi and 1 triệu 2, and multiplies out 3 nghìn tỷ."""
    total, scale = Fraction(0), 1
    for position, word in enumerate(words, 1):
        if word in SCALES:
            if SCALES[word] > scale > 1:
                total, value = Fraction(0), total + value
            value, scale = value * SCALES[word], SCALES[word]
        elif word == "rưỡi":
            value += Fraction(scale, 2)
        elif position == len(words) and lang == "vi" and word.isdecimal():
            value += Fraction(f"0.{word}") * scale
        elif not word.isalpha():
            total, value = total + value, next(iter(_readings(word, lang)), Fraction(0))
    return total + value


def _values_of(number: re.Match[str], lang: str) -> frozenset[Fraction]:
    """What a match of NUMBER can mean: nothing, for a spelling such as 1,2,3."""
    if number[0].isdecimal():  # the commonest case, for speed
        return frozenset([Fraction(int(number[0]))])
    if number["digits"]:
        power = Fraction(10) ** int(number["exponent"] or number["power"] or 0)
        values = [value * power for value in _readings(number["digits"], lang)]
    else:
        tops = _readings(number["top"] or number["over"], lang)
        bottoms = _readings(number["bottom"] or number["under"], lang)
        values = [int(number["whole"] or 0) + top / bottom for top in tops for bottom in bottoms if bottom]
    if number["scales"]:
        words = re.findall(r"[\d.,]+|[^\W\d]+", number["scales"].lower())
        values = [_scaled(value, words, lang) for value in values]
    return frozenset(-value for value in values) if number["sign"] else frozenset(values)


@lru_cache(maxsize=16384)
def read_quantity(text: str, lang: str) -> Quantity | None:
    """The one number that simplified text states, or None if it states anything else."""
    if in_words := NUMBER_IN_WORDS.match(text):
        text = in_digits(in_words) + text[in_words.end() :]
    number = NUMBER.search(text)
    if number is None:
        return None
    before, unit = text[: number.start()], text[number.end() :]
    if not _LEAD_IN.fullmatch(before) or (unit and not UNIT.fullmatch(unit)):
        return None
    values = _values_of(number, lang)
    if not values or _CHANGES_THE_VALUE.search(before) or _CHANGES_THE_VALUE.search(unit):
        return None
    scale = number["scales"].strip().lower()
    return Quantity(
        values, bool(PERCENT.match(unit)), scale if scale in SCALES else None, number[0], before, unit
    )


def _units_conflict(one: frozenset[str], other: frozenset[str]) -> bool:
    """Either may leave words out, as in $5 for $5 a day. But km is not km/h, and m is not m²."""
    fewer, more = sorted((one, other), key=len)
    measures = {word for word in more - fewer if word in UNIT_NAMES or word.isdigit()}
    is_optional = measures <= {"day", "week", "month", "year", "°", "celsius", "fahrenheit"} or "$" in fewer
    return bool(fewer) and not (fewer <= more and is_optional)


def _is_converted(given: Quantity, gold: Quantity, question: str) -> bool:
    """Whether it is the gold amount in another unit, where the question asked for no unit."""
    unit, gold_unit = " ".join(given.unit), " ".join(gold.unit)
    sizes = next((sizes for sizes in _UNIT_SIZES if unit in sizes and gold_unit in sizes), None)
    if not sizes or gold_unit in map(unit_name, re.findall(r"\b(?:many|in|to|into|nhiêu) (\w+)", question)):
        return False
    return any(value * sizes[unit] / sizes[gold_unit] in gold.values for value in given.values)


def _is_rounded(given: Quantity, gold: Quantity) -> bool:
    """Whether they differ only by the last digit of a float in the gold, or of a long decimal for a fraction."""
    digits, gold_digits = (len(re.sub(r"^[-0.]*|\D", "", quantity.written)) for quantity in (given, gold))
    error, size = min(abs(a - b) for a in given.values for b in gold.values), abs(max(gold.values))
    if FRACTION.fullmatch(gold.written) and "." in given.written and digits >= 7:
        return 2 * error * Fraction(10) ** len(given.written.partition(".")[2]) <= 1
    return "." in gold.written and gold_digits >= 15 and error * 10**13 < size


def same_quantity(given: Quantity, gold: Quantity, question: str) -> bool:
    if (given.before or given.after) and _units_conflict(given.unit, gold.unit):
        return _is_converted(given, gold, question)
    if given.values & gold.values or _is_rounded(given, gold):
        return True
    if given.percent != gold.percent:
        percent, share = (given, gold) if given.percent else (gold, given)
        return any(value / 100 in share.values for value in percent.values)
    # Asked "how many million?", the gold answer is 5 and a good reply is "5 million".
    for scaled, bare in ((given, gold), (gold, given)):
        if scaled.scale and not bare.scale and scaled.scale in unicodedata.normalize("NFC", question).lower():
            return any(value / SCALES[scaled.scale] in bare.values for value in scaled.values)
    return False
