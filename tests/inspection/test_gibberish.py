"""Gibberish is found by its form in any language. It is asked for again, and is never cut."""

# ruff: noqa: SIM905

import json
import random

import pytest

from support.clients import block, dsml
from support.judging import cause, judge

PROSE = {
    "English": "The ferry leaves the harbour at six, and the last bus meets it beside the pier. "
    "When the wind is strong, the captain waits until morning. Travellers can sleep at the inn, "
    "which is rarely full before summer. Bring some cash, because the only machine on the island "
    "is often empty. Bicycles travel free, although dogs need a ticket of their own. Most people "
    "walk across the moor, climb the tower and return along the western beach before dark.",
    "Spanish": "El barco sale del puerto a las seis, y el último autobús espera junto al muelle. "
    "Cuando sopla mucho viento, el capitán aguarda hasta la mañana. Los viajeros pueden dormir en "
    "la posada, que rara vez está llena antes del verano. Lleva algo de dinero, porque el único "
    "cajero de la isla suele estar vacío. Casi todos cruzan el páramo, suben a la torre y vuelven "
    "por la playa del oeste antes de que anochezca.",
    "Russian": "Паром выходит из гавани в шесть, и последний автобус встречает его у причала. "
    "Когда ветер сильный, капитан ждёт до утра. Путники могут переночевать в гостинице, которая "
    "редко бывает полной до лета. Возьмите немного наличных, потому что единственный банкомат на "
    "острове часто пуст. Велосипеды перевозят бесплатно, хотя собакам нужен свой билет. Почти все "
    "идут через пустошь, поднимаются на башню и возвращаются вдоль западного берега до темноты.",
}
CHINESE = (
    "渡轮六点离港末班车在码头等候风大时船长会等到早上旅客可以住客栈夏天以前很少满员请带些现金因为岛上"
    "唯一取款机经常没钱自行车免费但狗要另外买票多数人穿过荒野登塔再沿西边海滩于天黑前返回"
)
SALAD = 'name="false" string="false">" index="false">7 [" index">87"> '


def words_of(language):
    return PROSE[language].split()


def taken_over(words, fragments, seed, joint=" "):
    """More and more of the words give way to the fragments."""
    rng, said = random.Random(seed), []
    for number, word in enumerate(words):
        said.append(word)
        while rng.random() < min(0.7, number / 30):
            said.append("".join(rng.choices(fragments, k=rng.choice([1, 1, 1, 2, 3]))))
    return joint.join(said)


def wall(words, seed, more=()):
    rng, marks = random.Random(seed), ["...", "…", "..", " ", "\xa0", " …", ".....", *more]
    return "\n".join(
        rng.choice(["", "", rng.choice(words)]) + "".join(rng.choices(marks, k=rng.randint(1, 3)))
        for _ in range(90)
    )


def glued(words, tokens, seed):
    rng, tokens = random.Random(seed), iter(tokens)
    places = {rng.randrange(start, start + 6) for start in range(2, len(words) - 8, 10)}
    return " ".join(
        (word.strip(",.") * 2)[:4] + next(tokens) if at in places else word
        for at, word in enumerate(words)
    )


def run_of(language):
    words = list(dict.fromkeys(word.strip(",.").lower() for word in words_of(language)))
    return " ".join(words + [word + "s" for word in words])


def share_found(texts):
    verdicts = [judge(text).verdict for text in texts]
    return verdicts.count("degenerate") / len(verdicts)


@pytest.mark.parametrize("language", PROSE)
@pytest.mark.parametrize("fragments", [["Qx"], ["oth", "O"], ["ция"], ["的"]], ids=str)
def test_a_fragment_that_takes_over_is_found(language, fragments):
    assert share_found(taken_over(words_of(language), fragments, n) for n in range(20)) >= 0.9


@pytest.mark.parametrize("fragment", ["呃", "嘅嘢"])
def test_a_fragment_is_found_in_a_script_without_spaces(fragment):
    assert share_found(taken_over(CHINESE, [fragment], n, "") for n in range(20)) >= 0.9


@pytest.mark.parametrize("words", [*map(words_of, PROSE), CHINESE], ids=[*PROSE, "Chinese"])
@pytest.mark.parametrize(
    "more", [(), ("。。。", "・・・", "‥"), ("??", "**", "!"), ("\u200b", "\u200f")], ids=ascii
)
def test_a_wall_of_ellipses_is_found(words, more):
    assert share_found(wall(words[:8], n, more) for n in range(20)) >= 0.9


@pytest.mark.parametrize("language", PROSE)
@pytest.mark.parametrize(
    "tokens",
    [
        "窗户 邮政 琥珀 季度 闸门 出版 事实 沉淀",
        "极 極 极 極 极 極 极 極",
        "창문 우편 호박 계절 수문 출판 사실 침전",
        "نافذة بريد فصل باب نشر حقيقة ماء قلم",
    ],
    ids=["Chinese", "one ideograph", "Korean", "Arabic"],
)
def test_foreign_tokens_that_are_glued_into_words_are_found(language, tokens):
    assert share_found(glued(words_of(language), tokens.split(), n) for n in range(20)) >= 0.9


@pytest.mark.parametrize("language", PROSE)
def test_a_run_of_words_is_decay_if_it_grows_out_of_prose_or_reaches_the_limit(language):
    run = run_of(language)
    assert cause(f"{PROSE[language]} {run}.") == cause(run, finish="length") == "word_run"
    assert cause(f"{PROSE[language]}\n\n{run}") is cause(f"Here is your list: {run}") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SALAD + "</parameter>", "attribute_salad"),
        (
            "".join(random.Random(1).choices([" the", "数据", "ция", "لة", "습니다"], k=150)),
            "script_salad",
        ),
        ("Привет, как дела у вас сегодня?".encode().decode("latin-1"), "mojibake"),
        ("Th\ufffd fi\ufffd\ufffd is n\ufffdt r\ufffd\ufffddy \ufffd\ufffd all", "mojibake"),
        (wall(words_of("English"), 0), "junk_fragment"),
    ],
    ids=lambda value: value[:14],
)
def test_gibberish_is_found_in_content_fences_reasoning_and_arguments(text, expected):
    assert cause(text) == cause(f"```\n{text}") == cause(reasoning=text) == expected
    assert cause(calls=[("read", json.dumps({"path": text}))]) == expected


def drawn(units, between, count=300, weights=None):
    return between.join(random.Random(0).choices(units, weights, k=count))


@pytest.mark.parametrize(
    "text",
    [
        drawn(
            "positive negative neutral mixed spam unsure".split(), "\n", weights=[9, 5, 1, 1, 1, 1]
        ),
        drawn("A B C D E F G".split(), " ", weights=[5, 5, 1, 1, 1, 1, 1]),
        drawn([".-", "-...", "-.-.", ".", "..", "...", "/"], " "),
        "".join(
            f"{word.title()} {'.' * (40 - len(word))} {n}\n"
            for n, word in enumerate(words_of("English"))
        ),
        "".join(f"Loading{'.' * (n % 9 + 1)}\n" for n in range(200)),
        "Na na na, na na na na\nHey now, hey now\nNa na\nWe sail at dawn, na na na na na\n" * 12,
        ", ".join("a" * n + "b" * n for n in range(1, 50)),
        "Ġ marks a space in GPT-2's vocabulary, as in Ġworld, and Ċ a line break.",
        "Il-Ġimgħa li għaddiet mort Ċirkewwa ma' Ġorġ u Ġanna.",
        "iPhone用户可以在Settings里打开Wi-Fi。日本語ではGitHubのREADMEを読む。Файл README.md.",
        "이 API를 호출하면 server에서 token을 만들고 client에게 JSON으로 보냅니다.",
        "우리 팀은 Rust는 정말 빠르고 또한 Swift는 매우 쉽고 "
        "그리고 Java는 아주 흔하고 요즘 Go는 많이 쓰인다.",
        "むかし むかし ある ところに おじいさんと おばあさんが なかよく いました。"
        "おじいさんは やまへ しばかりに おばあさんは かわへ せんたくに いきました。(PDF)",
        "The gap is 5 μm wide, so TNFα and IL1β bind, while NFκB and PPARγ rise by Δx in time.",
        "".join(f'<param name="p{n}" string="{n}">v</param>\n' for n in range(40)),
    ],
    ids=lambda text: text[:14],
)
def test_labels_refrains_and_real_languages_are_clean(text):
    assert cause(text) is None


def test_a_long_command_is_no_run_of_words():
    assert cause(f"Run it like this: install lib2 {run_of('English')}") is None


def test_speech_without_punctuation_is_clean_even_at_the_limit():
    spoken = " ".join(word.strip(",.").lower() for word in words_of("English") * 2)
    assert cause(spoken, finish="length") is None


def test_gibberish_is_clean_only_if_it_is_quoted_from_the_prompt():
    garbled = "Привет, как дела у вас сегодня?".encode().decode("latin-1")
    assert cause(garbled, ask=f"Print this: {garbled}") is None
    assert cause(garbled, ask="Show me an example of mojibake.") == "mojibake"


@pytest.mark.parametrize(
    "unit", [SALAD, "Ã©tÃ© Ã¨re ", " the数据ция습니다لة"], ids=["attributes", "mojibake", "scripts"]
)
def test_text_that_only_looks_odd_is_asked_for_again_and_never_cut(unit):
    report = judge("".join(f"{unit}{n}" for n in range(5000)), finish="length")
    assert report.faulty and not report.repairable and report.runaway is None


def test_markup_that_decays_into_salad_is_cut_soon_and_keeps_its_calls():
    calls = block(dsml("read", path="a"))
    report = judge(calls + SALAD * 80, finish="length")
    assert len(report.salvaged) == 1 and report.runaway.clean_length <= len(calls) + len(SALAD)
