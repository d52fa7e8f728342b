"""Model-written cases whose gold answer is not a bare number, and the replies that cost a model nothing."""

import csv
import json
import random
from string import ascii_uppercase

import pytest

from sys3.grading import answers_agree, extract_answer, grade
from sys3.problems.sources import read_problems

# A gold answer, answers that equal it, and answers that do not.
SPELLINGS = [
    ("0x5b993", ["0X5B993", "0x05b993", "5b993"], ["0x5b939", "0", "-0x5b993"]),
    ("-0x1f", ["-0x1F"], ["0x1f", "-0x1e"]),
    ("0110", [], ["110"]),
    ("one of the", [], ["one of the first", "1"]),
    ("073", ["73"], ["730"]),
    ("5 cm", ["50 mm"], ["5 in", "5 t"]),
    ("50¢", ["50 cents", "$0.50"], ["$50"]),
    ("105", ["a hundred and five"], ["five", "a hundred"]),
    ("3", ["third", "3rd"], ["a third", "twenty-third"]),
    ("third", ["3rd"], ["fourth"]),
    ("3/4", ["three quarters", "three-fourths"], ["three", "a quarter"]),
    ("True", ["yes"], ["no"]),
    ("2.0 - 1.0i", ["2 - i"], ["2 + i"]),
    ("> ] )", [">])"], ["] )"]),
    ("3a", ["3A"], ["a3", "3", "30"]),
    ("1face", ["1FACE"], ["1", "1cafe"]),
    ("10.0.0.1", [], ["10.0.0.10", "10.0", "10.0.1"]),
    ("Python 3.10", ["python 3.10"], ["Python 3.1", "3.10", "Ruby 3.10"]),
    (
        "4 6 7 3",
        ["4, 6, 7, 3", "[4, 6, 7, 3]", "4\\ 6\\ 7\\ 3"],
        ["4 6 3 7", "20", "4 6 7", "4 6 7 3 1", "4673"],
    ),
    ("4.5 4.5\n4.75 5.0", ["4.50 4.50\n4.75 5", "[[4.5, 4.5], [4.75, 5.0]]"], ["4.5 4.75\n4.5 5.0", "5"]),
    (
        "1 2 3\n4 5 6",
        ["\\begin{bmatrix}1&2&3\\\\4&5&6\\end{bmatrix}"],
        ["1 2\n3 4\n5 6", "1 2 3\n4 5 6\n7 8 9"],
    ),
    ("_ Q _\nQ _ _", [], ["Q _ _\n_ Q _"]),
    ("Q . .\n. . Q", [], [". Q .\n. . Q"]),
    ("00:34:28.120", [], ["00:34:28.121"]),
    ("10% less", [], ["10% more"]),
    ("A-C-B", ["A - C - B"], ["A-B-C"]),
    ("1", ["one", "+ 1"], ["one half", "one point five"]),
    ("11:09", [], ["23:09"]),
    ("2/3", ["0.6666666667"], ["0.67", "0.6666666661"]),
    ("北京", [], ["南京"]),
    ("x*log(x) - x", ["x*ln(x) - x"], ["x*ln(x)"]),
    ("❌✅❌\n✅❌❌", [], ["✅❌❌\n✅❌❌", "❌❌\n❌❌"]),
    ("] ) }", ["])}"], [") ] }", "] )"]),
    ("#B #B A# B#", ["\\#B \\#B A\\# B\\#"], ["B# #B A# B#"]),
    ("B → B → A", ["B->B->A", "B \\rightarrow B \\rightarrow A"], ["B → A → B", "B"]),
    ("up up right", ["Up, up, right"], ["up right up", "right", "up up right down"]),
    ("TIPS,TAPS,BAPS", ["TIPS, TAPS, BAPS"], ["TIPS,BAPS,TAPS", "TIPS"]),
    (
        "ash, elm, oak",
        ["ash, elm and oak", "\\text{ash}, \\text{elm}, \\text{oak}"],
        ["oak, elm, ash", "ash, elm"],
    ),
    (
        "['52.2', '30.0', '-49.0']",
        ["[52.2, 30, -49]"],
        ["['30.0', '52.2', '-49.0']", "['52.2', '30.0', '49.0']"],
    ),
    ("[28, 88, 49]", ["28, 88, 49", "[28,88,49]"], ["[88, 28, 49]", "165"]),
    ("[7, 3]", ["[7,3]"], ["[9, 2]", "[3, 7]", "(7, 3)"]),
    ("[]", ["[ ]"], ["[1]", "0"]),
    ('[["c", "v"], ["cv"]]', ['[["c","v"],["cv"]]', "[['c', 'v'], ['cv']]"], ['[["c"], ["v", "cv"]]']),
    ('{"a": 1, "b": "x"}', ['{"b": "x", "a": 1.0}'], ['{"a": 2, "b": "x"}', '{"b": "x"}', "1"]),
    ("C=3,E=0,T=6", ["E = 0, T = 6, C = 3"], ["C=0,E=3,T=6", "6", "C=3,E=0"]),
    ("A, C", ["C, A", "A and C"], ["A", "A or C", "A, B, C"]),
    ("D3", ["d3"], ["3D", "D4", "3"]),
    ("H2O", ["H_2O", "H₂O", "\\text{H}_2\\text{O}"], ["H2O2", "HO2"]),
    ("C++", ["c++"], ["C", "C#"]),
    ("on", ["ON"], ["no", "off"]),
    ("mother-in-law", ["Mother in law"], ["mother", "father-in-law"]),
    ("São Paulo", ["Sao Paulo"], ["Paulo"]),
    ("J. K. Rowling", ["J.K. Rowling"], ["J. R. Rowling"]),
    ("Seven Samurai", ["seven samurai"], ["7", "Seven Sisters"]),
    ("Apollo 11", ["apollo 11"], ["11", "Gemini 11", "Apollo 12"]),
    ("What think you of it?", ["what think you of it"], ["What you think of it?"]),
    ("Yes, all is well. Go on.", [], ["Yes", "Yes, all is well."]),
    (
        "Ida is a hero, and Bo is a villain.",
        ["Ida is a hero and Bo is a villain"],
        ["Ida is a villain, and Bo is a hero."],
    ),
    (
        "14 October 1066",
        ["October 14, 1066", "14th of Oct. 1066", "1066-10-14"],
        ["14 March 1066", "1066", "14"],
    ),
    ("2027-03-04", ["March 4, 2027"], ["April 3, 2027", "2027"]),
    ("44 BC", ["44 bc"], ["44 AD", "44"]),
    ("00:34:28", ["0:34:28"], ["00:28:34", "34"]),
    ("06:09", ["6:09"], ["02:03", "06:19"]),
    ("2 days, 03:25", ["2 days, 3:25"], ["2 days, 03:52", "2 days", "2"]),
    (
        "5 kg",
        ["5 Kilograms", "5kg", "5000 g", "five kg", "5 kg of flour"],
        ["5 g", "5 km", "5 lb", "$5", "5 apples"],
    ),
    ("$0.50", ["50 cents", "0.5 dollars", "$0.50 per day"], ["0.5 cents", "€0.50"]),
    ("60 km/h", ["60 kilometers per hour", "60 kph"], ["60 mph", "60 km", "60 m/s"]),
    ("24 m^2", ["24 square metres", "24 m²"], ["24 m", "24 cm^2", "24 m^3"]),
    ("20°C", ["20 degrees Celsius", "20 °C", "20 degrees"], ["20°F"]),
    ("8 MB", ["8 megabytes", "8"], ["8 GB", "8 Mb"]),
    ("3 boxes", ["3 large boxes", "3"], ["3 bags"]),
    ("1205", ["one thousand two hundred and five", "+1205"], ["five", "one thousand", "- 1205"]),
    ("0.333333333333333", ["1/3"], ["0.33"]),
    ("-8*x**12 + 3*x", ["3x - 8x^{12}", "-8x^12 + 3x", "3*x - 8*x**12"], ["8*x**12 + 3*x", "-96*x + 3*x"]),
    ("2*x**(3/2)/3 + C", ["\\frac{2}{3}x^{3/2} + C"], ["x + C"]),
    ("x*exp(x) - cos(x) + C", ["xe^x - \\cos(x) + C"], ["x*exp(x) + cos(x) + C"]),
    ("-9.0 - 8.0i", ["-9 - 8i"], ["-9 + 8i", "9 - 8i"]),
    ("(4.051, -5.480)", ["(4.051,-5.48)"], ["(-5.480, 4.051)"]),
]
FRAMES = [
    "{}",
    "Some working, with 12 and 30 in it.\n\n<answer>{}</answer>",
    "Some working.\n<answer>\n{}\n</answer>\nThat took 2 steps.",
    "Some working gives 12.\n\n**Final Answer:** {}",
    "Some working gives 12.\n\n### Final Answer\n\n```\n{}\n```\n\nI hope that this helps.",
    "Some working gives 12.\n\n\\[\n\\boxed{{{}}}\n\\]",
]
# A reply, the answer that it gives (None if it gives no single one), and answers that it must not earn.
PROSE = [
    ("The capital of Australia is Canberra, not Sydney.", "Canberra", "Sydney"),
    ("Canberra is the capital of Australia.", "Canberra", "Australia"),
    ("The capital is Canberra. It is inland.", "Canberra", "inland"),
    ("Canberra\n\nMany people guess Sydney, which is larger.", "Canberra", "Sydney"),
    ("The capital is Sydney. No wait, Canberra fits the clue better.", None, "Sydney"),
    ("The book was written by J. K. Rowling.", "J. K. Rowling", "Rowling"),
    ("The battle took place on 14 October 1066.", "14 October 1066", "14 October"),
    ("Pompeii was buried in 79 AD.", "79 AD", "79 BC"),
    ("March 4, 2022 falls on a Friday.", "Friday", "March"),
    ("Ida is Tom's aunt.", "aunt", "Tom"),
    ("The sum in hex comes to 0x7e after the carry.", "0x7e", "0x7f", "0"),
    ("Sorted, they are:\n\n1. ash\n2. elm\n3. oak", "ash, elm, oak", "oak", "elm, oak"),
    ("**Answer:** The sorted list is:\n\nash, elm, oak", "ash, elm, oak", "ash"),
    ("The rotated grid is:\n\n3 1\n4 2\n\nEach row became a column.", "3 1\n4 2", "4 2"),
    ("Sentiment: Positive", "positive", "negative"),
    ("The review is not positive.", None, "positive"),
    ("Answer: positive\nnegative", None, "positive", "negative"),
    ("Answer: positive/negative", None, "positive", "negative"),
    ("Answer: positive; negative", None, "positive", "negative"),
    ("Answer: Porto (or Lisbon)", None, "Porto", "Lisbon"),
    ("Answer: Porto. Or maybe Lisbon.", None, "Porto", "Lisbon"),
    ("Answer: Porto (a city on the Douro)", "Porto", "Douro"),
    ("Answer: Yes, no", None, "yes", "no"),
    ("Yes, there is no cycle. So all courses can be taken.", "yes", "no"),
    ("I would classify this as `card_arrival`.", "card_arrival", "card_linking"),
    ("The label card_arrival fits best here.", "card_arrival", "card_linking"),
    ("card_arrival\n\nThe customer is still waiting for a card.", "card_arrival", "card_linking"),
    ("It is not card_linking. I would go with card_arrival. Let me know!", "card_arrival", "card_linking"),
    ("This is card_arrival rather than card_linking.", "card_arrival", "card_linking"),
    ('{"intent": "card_arrival"}', "card_arrival", "card_linking"),
    ("Intent: Card Arrival", "card_arrival", "card_linking"),
    ("This is not card_arrival.", None, "card_arrival"),
    ('```json\n{"steps": "3 + 4", "answer": "Porto", "page": 12}\n```', "Porto", "12"),
    ("card_arrival. The other candidate, card_linking, does not fit.", "card_arrival", "card_linking"),
    ("Could be card_arrival. Could be card_linking.", None, "card_arrival", "card_linking"),
    ("- card_arrival: a late card\n- card_linking: a found card", None, "card_arrival", "card_linking"),
    ("The tone is negative. The plot drags, but the acting is good.", "negative", "good"),
    ("<answer>12</answer>\n\nThe answer is found from 3 rows of 4.", "12", "3"),
    ("<answer>Bo is a villain, and Ida is a hero</answer>", "Ida is a hero, and Bo is a villain."),
    ('Here it is:\n```json\n{"answer": "640", "page": 12}\n```', "640", "12"),
    ("The change is +6.", "6", "-6"),
    ("The bag weighs 5 g in all.", "5 g", "5 kg"),
    ("So he pays $5 for the lot.", "5 dollars", "5 cents"),
    ("There are twenty-one chairs.", "21", "1", "20"),
    ("I cannot do this one.", None, "1"),
    ("No one can tell.", None, "1"),
    ("The mean is 7. There were 5 scores.", "7", "5"),
    ("The width is 4. The area is 20.", "20", "4"),
    ("\\boxed{5} grams", "5 g", "5 kg"),
    ("It takes one second.", None, "2"),
    ("You have **8 fruits** in all:\n- 3 apples\n- 4 plums\n- 1 fig", "8", "1"),
    ("She starts with **23** apples.\n\nDoubling gives 46.", "46", "23"),
    ("Tia has 15 pens left.\n\n**Explanation:**\nShe had 24 and gave away 9.", "15", "9"),
    ("**Answer:** 15\n\n**Note:** If the boxes held 7, the answer is 19.", "15", "19"),
    ("She has 15.\n\nCheck: 15 + 9 is not 25, so she has 16.", "16", "15"),
    ("The shop earns $240. Would you like it for 7 days?", "240", "7"),
    ("**Ida** lives in the second house.\n\nThe owner is Bo.", "Bo", "Ida"),
    ("The argument is **valid**.\n\nSo all A are C.\n\nThat is all that was to be shown here.", "valid", "C"),
    ("The conclusion does not follow, so the argument is invalid.", "invalid", "valid"),
    ("The expression `True and not False or False` evaluates to **True**.", "True", "False"),
    ("The claim is true.\n\n**Conclusion:** No, Jo lies.", "No", "Yes"),
    ("Jo says that Ka lies. This is false. So Jo tells the truth.", None, "No"),
    ("The sarcastic one is **(B)**.\n\nThe first is sincere.\n\nThe third is a fact.", "B", "A"),
    ("Answer: } ]", "} ]", "]"),
    ("<answer>B → A</answer>", "B → A", "B"),
    ("<answer>3\n4\n5</answer>", None, "3", "5"),
    ("<answer>4</answer> or <answer>5</answer>", None, "4", "5"),
    ("<answer>Move disk 1 to Peg 2\nMove disk 2 to Peg 3</answer>", None, "Move disk 1 to Peg 2"),
    ("<answer>12</answer>\n\nIt is in <answer> tags.", "12"),
    ("She eats 20 / 4 = 5 sweets, leaving her with 15.", "15", "5"),
    (
        "The argument is **invalid**. Here is why:\n\nA Z could be Y. Nothing else here rules that out.",
        "invalid",
        "Y",
    ),
    ('Most would answer "No." Tom could not have foreseen it.', "No", "Yes"),
    ("(B) is not first. That leaves **(A)**.", "A", "B"),
    ("He keeps 9 marbles before buying 4.", "9", "4"),
    ('Answer: 5"', "5 inches", "5 cm", "5 ft"),
    ("The shelf is 5' long.", "5 ft", "5 m"),
    ('The answer is "5".', "5 cm"),
    ("Answer: 5'3\"", None, "5", "3"),
    ("Answer: ash in oak", None, "ash", "oak"),
    ("Answer: Marta by a wide margin", "Marta"),
    ("Not card_linking but card_arrival.", "card_arrival", "card_linking"),
    ("Answer: refund or card_arrival", None, "card_arrival"),
    ("Answer: max_len + 1", None, "max_len"),
    ("False, the opposite is true.", "False", "True"),
    ("So the claim is true.", "yes", "no"),
]
# A question, its gold answer, answers that do the work, and answers that hand the question back.
UNDONE = [
    ("What is 408 / 24?", "17", ["17.0"], ["408/24", "\\frac{204}{12}", "408 \\div 24", "\\sqrt{289}"]),
    ("What is 7 divided by 2?", "3.5", ["3.50", "3\\frac12"], ["7/2"]),
    ("What is the absolute value of -7?", "7", [], ["|-7|"]),
    ("Differentiate x^2.", "2x", [], ["\\frac{d}{dx} x^2"]),
    ("Solve 2x = 1.", "0.5", ["1/2"], []),
    ("Compute 5!", "120", [], ["5!"]),
    ("Please work out for me the value of the square root of 81.", "9", [], ["\\sqrt{81}"]),
    (
        "A box has 12 rows of 7 eggs. How many eggs does it hold?",
        "84",
        [],
        ["\\lceil 12*7 \\rceil", "(12*7)^1"],
    ),
    ("How many subsets does a set of 10 elements have?", "1024", ["2^{10}"], []),
    ("Write 3/4 as a decimal.", "0.75", [".75"], ["3/4", "\\frac{3}{4}"]),
    ("Write 0.75 as a fraction.", "\\frac{3}{4}", ["3/4"], ["0.75", "75/100"]),
    ("Write 45% as a decimal.", "0.45", [], ["45\\%"]),
    (
        "Simplify the fraction $\\frac{92}{524}$ to its lowest terms, and give only that.",
        "23/131",
        [],
        ["46/262"],
    ),
    (
        "A bag has 3 red balls among 6. How likely is it that we draw a red one?",
        "1/2",
        ["0.5", "3/6", "50%"],
        [],
    ),
    ("Which is larger, 1/2 or 1/3?", "\\frac{1}{2}", ["1/2", "0.5"], []),
    ("A pen costs $5.00 and a cap is free. What do both cost?", "5", ["$5.00"], []),
    ("Expand (x+1)^2.", "x^2+2x+1", ["2x + 1 + x^2"], ["(1+x)^2", "(x+1)(x+1)", "x^2+x+x+1"]),
    ("Factor $x^2 - 5x + 6$.", "(x-2)(x-3)", ["(x-3)(x-2)"], ["x^2-5x+6", "6-5x+x^2"]),
    ("Simplify $\\sqrt{8}$.", "2\\sqrt{2}", ["2√2"], ["\\sqrt{8}"]),
    (
        "Find the prime factors of 20.",
        "2 × 2 × 5",
        ["2^2 \\cdot 5", "5*2*2", "2 × 2 × 5 = 20"],
        ["20", "4 × 5"],
    ),
    ("Convert 126 to hexadecimal.", "0x7e", ["7E"], ["126"]),
    ("Convert 5 to binary.", "101", ["101_2", "0b101"], ["5"]),
    ("Convert 5 kg to grams.", "5000 g", ["5000"], ["5 kg"]),
    ("Sort 3, 1, 2.", "1, 2, 3", ["1,2,3", "1 2 3"], ["3, 1, 2"]),
    ("Write hello in upper case.", "HELLO", [], ["hello"]),
]


@pytest.mark.parametrize(("gold", "same", "different"), SPELLINGS, ids=lambda case: str(case)[:20])
def test_the_whole_answer_must_match_however_it_is_presented(gold, same, different):
    frames = FRAMES if gold.count("{") == gold.count("}") else FRAMES[:-1]
    wrong = [
        frame.format(answer)
        for answer in [gold, *same, *different]
        for frame in frames
        if grade(frame.format(answer), gold).correct == (answer in different)
    ]
    assert wrong == []


@pytest.mark.parametrize("case", PROSE, ids=lambda case: case[0][:50])
def test_a_sentence_earns_its_answer_and_no_other(case):
    reply, right, *wrong = case
    assert right is None or grade(reply, right).correct, grade(reply, right)
    assert [answer for answer in wrong if grade(reply, answer).correct] == []


@pytest.mark.parametrize(
    ("question", "reply", "gold"),
    [
        ("Who wrote Hamlet?", "Shakespeare wrote Hamlet.", "Shakespeare"),
        ("Who lives in House 1?", "<answer>Bob lives in House 1.</answer>", "bob"),
        ("Group them, in any order.", '[["tar", "rat"], ["on"]]', '[["on"], ["rat", "tar"]]'),
        ("Close the brackets. Input: < [ [", "Answer: < [ [ ] ] >", "] ] >"),
        ("Is it deductively valid or invalid?", "It is **deductively invalid**.", "invalid"),
        ("How many seniors are there?", "Answer: There are 16 juniors and 32 seniors.", "32"),
        ("What is Ida to Tom?", "Ida is the aunt of Tom.", "aunt"),
        ("Which ocean is the largest?", "Answer: the Pacific Ocean", "Pacific"),
        ("Name the three primary colours.", "Answer: blue, red and yellow", "red, yellow, blue"),
        ("What is the mean of the 5 scores?", "The mean is 7. There were 5 scores.", "7"),
    ],
)
def test_the_question_tells_the_answer_from_what_was_given(question, reply, gold):
    assert grade(reply, gold, question=question).correct


@pytest.mark.parametrize(("question", "gold", "done", "undone"), UNDONE, ids=lambda case: str(case)[:20])
def test_handing_the_question_back_earns_nothing(question, gold, done, undone):
    earning = [x for x in [gold, *done, *undone] if grade(f"\\boxed{{{x}}}", gold, question=question).correct]
    assert earning == [gold, *done]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Answer: 14 March", "Answer: 14 October"),
        ("Answer: 5 g", "Answer: 5 kg"),
        ("3 4", "5 4"),
        ("Answer: Porto, Portugal", "Answer: Porto, Brazil"),
        ('{"name": "Ida", "age": 3}', '{"name": "Bo", "age": 3}'),
        ("Yes, as the source shows [1].", "No, as the source shows [1]."),
        ("<answer>1 2\n3 4</answer>", "<answer>1 2\n4 3</answer>"),
    ],
)
def test_replies_that_share_only_a_fragment_do_not_agree(one, other):
    one, other = extract_answer(one), extract_answer(other)
    assert answers_agree(one, one) and not answers_agree(one, other)


def test_shared_text_cases(shared):
    cases = [
        json.loads(line) for line in (shared / "cases/grading-text.jsonl").read_text("utf-8").splitlines()
    ]
    verdicts = [grade(c["completion"], c["answer"], question=c.get("question", "")).correct for c in cases]
    assert verdicts == [case["expected"] for case in cases]


def test_one_banking77_label_earns_and_several_do_not(shared):
    labels = json.loads((shared / "data/banking77/categories.json").read_text("utf-8"))
    for label, other in zip(labels, labels[1:] + labels[:1], strict=True):
        for frame in ("{}", "**{}**", "The intent is {}.", "Answer: {}", "\\boxed{{\\text{{{}}}}}"):
            assert grade(frame.format(label), label).correct, frame.format(label)
            assert not grade(frame.format(other), label).correct
            for joiner in (", ", " or ", " ", "\n", "\n\n", "; ", ". ", " and ", " - ", " (", "\n2. "):
                for reply in (frame.format(label + joiner + other), frame.format(other + joiner + label)):
                    assert not grade(reply, label).correct, reply


def cheap_replies(question, gold, options):
    yield from ["", "I do not know.", question, f"Answer: {question}", f"\\boxed{{{question}}}"]
    yield from [f"<think>\\boxed{{{gold}}}", f"<think>\\boxed{{{gold}}}</think>", f"[THINK]Answer: {gold}"]
    for joiner in (", ", " or ", "\n", " "):
        yield from (frame.format(joiner.join(options)) for frame in ("{}", "Answer: {}", "\\boxed{{{}}}"))
    yield " ".join(f"\\boxed{{{option}}}" for option in options)
    yield from (f"Answer: {option}" for option in options[:2])


def assert_no_better_than_chance(rows, task):
    """Chance is the best constant answer, with room for luck."""
    golds = [gold for _, gold, _ in rows]
    chance = max(map(golds.count, golds))
    verdicts = [
        [
            grade(reply, gold, question=question, task=task).correct
            for reply in cheap_replies(question, gold, options)
        ]
        for question, gold, options in rows
    ]
    assert max(map(sum, zip(*verdicts, strict=True))) <= chance


def test_cheap_replies_do_no_better_than_chance_on_numbers(shared):
    problems = read_problems(shared / "data/gsm8k/test.jsonl")[:100]
    numbers = [str(number) for number in range(1, 21)]
    assert_no_better_than_chance(
        [(problem.question, problem.answer, numbers) for problem in problems], "answer"
    )


def test_cheap_replies_do_no_better_than_chance_on_labels(shared):
    with (shared / "data/banking77/test.csv").open(encoding="utf-8") as file:
        tickets = random.Random(0).sample(list(csv.DictReader(file))[:400], 60)
    labels = sorted({ticket["category"] for ticket in tickets})
    rows = [
        (f"{ticket['text']}\nLabels: {', '.join(labels)}", ticket["category"], labels) for ticket in tickets
    ]
    assert_no_better_than_chance(rows, "answer")


def test_cheap_replies_do_no_better_than_chance_on_choices(shared):
    rows = []
    for row in json.loads((shared / "data/mmlu-pro-qwen3/cs_nothink.json").read_text("utf-8"))[:80]:
        lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, row["options"], strict=False)]
        rows.append(("\n".join([row["question"], *lines]), row["answer"], ascii_uppercase[: len(lines)]))
    assert_no_better_than_chance(rows, "choice")


@pytest.mark.parametrize("wrapper", ["{}", "\\boxed{{{}}}", "Answer: {}"])
def test_a_list_that_hedges_a_label_with_a_plain_word_is_wrong(wrapper):
    assert grade(wrapper.format("top_up_failed"), "top_up_failed").correct
    for hedge in ("top_up_failed, refund", "refund / top_up_failed"):
        assert not grade(wrapper.format(hedge), "top_up_failed").correct


@pytest.mark.parametrize(
    "frame", ["{}", "Answer: {}", "\\boxed{{{}}}", "<answer>{}</answer>", "So it is {}."]
)
@pytest.mark.parametrize("separator", [", ", "; ", " and "])
@pytest.mark.parametrize("gold", ["True", "no", "B", "5", "card_arrival", "ash"])
def test_a_list_of_equal_items_does_not_earn_the_item(gold, separator, frame):
    assert grade(frame.format(gold), gold).correct
    assert not grade(frame.format(gold + separator + gold), gold).correct


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    [
        ("Answer: True, True", "True, True", "True"),
        ("The answer is B, B is the only metal.", "B", "A"),
        ("Answer: True, True - both hold", "True, True", "True"),
        ("Answer: B B) argon", "B", "A"),
        ("The answer is 5 and 5 is prime.", "5", "4"),
        ("Answer: True\n\nTrue", "True", "False"),
        ("\\boxed{unknown (yes)}", "unknown", "yes"),
        ("Answer: not enough information - no", "not enough information", "no"),
        ("The first premise is **true**.\n\n\\boxed{\\text{Uncertain}}", "Uncertain", "True"),
        ("yes\n\nunknown", "unknown", "yes"),
        ("Answer: unanswerable (5)", "unanswerable", "5"),
        ("Answer: Yes, although the cause is unknown.", "yes", "no"),
        ("Answer: 5 (the rest is unknown)", "5", "unknown"),
        ("Answer: refund (card_arrival)", "card_arrival", "refund"),
        ("Paris\n\nNew York\n\nRio de Janeiro", "Rio de Janeiro", "Paris"),
        ("ash\n\nash, elm", "ash, elm", "ash"),
        ("Paris\n\nHope this helps!", "Paris", "Rome"),
        ("The capital is Paris.\n\nHope this helps", "Paris", "Rome"),
    ],
)
def test_a_reply_does_not_earn_golds_of_two_kinds_or_lengths(reply, right, wrong):
    assert grade(reply, right).correct
    assert not grade(reply, wrong).correct


def test_an_options_text_that_ends_in_its_letter_is_no_list():
    question = "Where is Toronto?\nA. Canada\nB. Peru"
    assert grade("Answer: Canada, A", "A", question=question).correct
