"""Token salad is found by its form, and text that only looks odd is left alone."""

# ruff: noqa: SIM905

import base64
import json
import random
import string
import uuid

import pytest

from sglang_watchdog.inspection.degeneration.salad import plainly_clean, salad_passages
from sglang_watchdog.inspection.output import ChoiceUsage, Finish, Output
from sglang_watchdog.inspection.verdicts import Cause
from support.clients import WITH_TOOLS
from support.judging import cause, judge, judge_in_pieces

LATIN = (
    " lantern| Okla|ivably|.setTitle| Marquis|_FLAG|ography| plumb|Handler| THEIR|zeich| gravel|"
    "ipeg| Rotter|(ctx| nuovo|ELLOW| whisk|.parent|ustain| Bergen|Queue| drought|izzato|_len| Kew|"
    " amend|ORITY| tariffs|Sprite| obl|ichever| Yuk|=len| saddle|arness| Tues|GetName| kleine|"
    " vow|ulsion| Pagan|_rows| inher|Locale| stitched|quet| Lisbon| NPC|aternity| moss|ToFile"
).split("|")
CHINESE = "窗户 的话 沉淀 锅 不得不 邮政 绕 季度 琥珀 运行时 挺好 闸 出版社 蹲 事实上 钾".split()
RUSSIAN = " окон|ность| Перв|ывает| желез|ками| СССР|тель| Волг|ующ| поч|ению".split("|")
DEBRIS = [*'0123456789[]{}()"=,.:', " 12", " 7", " the", " of", "_id", " to", "node", " [", '":']
SCRAPS = "I will read| the file|Let me| and then|The user wants| run the| check|\n\n|I need to"
POOLS = {
    "latin": LATIN,
    "latin and chinese": LATIN + 2 * CHINESE,
    "latin and cyrillic": LATIN + 2 * RUSSIAN,
    "digits and brackets": DEBRIS + LATIN[:8],
    "think tags": [*SCRAPS.split("|"), *"3377904", "</think>", "</think>"],
}
PROSE = (
    "The ferry leaves at six, and the last bus meets it at the pier. If the wind is strong, it "
    "stays in the harbour until morning. You can sleep at the inn, which is rarely full in May. "
    "Bring cash, because the only machine on the island is often empty, and take a warm coat. "
)


def salad(pool, size, seed=0):
    rng = random.Random(seed)
    return "".join("".join(rng.sample(pool, len(pool))) for _ in range(size // 40))[:size]


def made(item, joint, count=40):
    rng = random.Random(0)
    return joint.join(item(rng) for _ in range(count))


def identifier(rng):
    a, b = rng.sample("load save row page user cache token frame index queue path limit".split(), 2)
    return rng.choice([a + b.title(), a.title() + b.title(), f"{a}_{b}".upper(), f"{a}_{b}"])


def password(rng):
    return "".join(rng.choices(string.ascii_letters + string.digits + "!@#$%^&*()-_=+", k=16))


def move(rng):
    return rng.choice(["", "N", "B", "Qx", "R"]) + rng.choice("abcdefgh") + rng.choice("12345678")


ODD_BUT_GOOD = {
    "base64": base64.b64encode(random.Random(0).randbytes(1500)).decode(),
    "base64 in lines": base64.encodebytes(random.Random(0).randbytes(1500)).decode(),
    "hashes": made(lambda rng: f"{rng.randbytes(20).hex()}  {identifier(rng)}.py", "\n"),
    "uuids": made(lambda rng: str(uuid.UUID(bytes=rng.randbytes(16))), " "),
    "identifiers": made(identifier, " ", 80),
    "passwords": made(password, "\n"),
    "chess": made(lambda rng: f"{rng.randrange(60)}.{move(rng)} {move(rng)}", " "),
    "table": made(lambda rng: f"|{identifier(rng)}|{rng.random():.2f}|{move(rng)}|", "\n"),
    "compact json": made(lambda rng: f'{{"{identifier(rng)}":[{rng.randrange(99)},null]}}', ","),
    "emoji": made(
        lambda rng: chr(rng.randrange(0x1F300, 0x1F500)) + rng.choice(["", " "]), "", 400
    ),
    "minified code": (
        "!function(e,t){var n=e.cfg||{},r=[],o=0;function i(e){return e&&1===e.nodeType"
        '}function a(e,n){for(var u=0;u<e.length;u++)i(e[u])&&r.push({el:e[u],k:n+"_"+o++})}t.on('
        '"load",function(){a(t.querySelectorAll("[data-x]"),n.p||"q"),r.length>3?e.z=r.map(c=>c.k)'
        '.join("|"):setTimeout(()=>a([],0),2e3)}),e.Q9={add:a,n:()=>o>>>0}}(window,document);'
    ),
    "formulas": (
        r"$$\int_0^1 x^2e^{-x}dx=[-x^2e^{-x}]_0^1+2\int_0^1xe^{-x}dx=2-5e^{-1}$$ so $I_2=2I_1-1/e$ "
        r"and $\sum_{k=1}^{n}k^3=(n(n+1)/2)^2$ with f(x)=3x2+2x-7, f'(2)=14, a1=4, a2=9, "
        r"P(A|B)=P(B|A)P(A)/P(B)=0.9*0.01/0.059≈0.153 and 2H2+O2→2H2O, C6H12O6+6O2→6CO2+6H2O "
        r"where $\det(A-\lambda I)=(2-\lambda)^2-1=0$ gives λ1=1, λ2=3"
    ),
    "greetings": (
        "French: Bonjour\nGerman: Guten Tag\nRussian: Здравствуйте\nGreek: Καλημέρα\n"
        "Japanese: こんにちは\nKorean: 안녕하세요\nChinese: 你好\nArabic: مرحبا\nHindi: नमस्ते\n"
        "Thai: สวัสดี\nHebrew: שלום\nPolish: Dzień dobry\nTurkish: Günaydın\nFinnish: Hyvää päivää\n"
        "Vietnamese: Xin chào\nZulu: Sawubona\nIcelandic: Góðan daginn\nGeorgian: გამარჯობა\n"
    ),
    "chinese with code": (
        '先用pip安装FastAPI和uvicorn然后在main.py里写app=FastAPI()并用@app.get("/v1/items")注册路由\n'
        "如果QPS超过500就把Redis的maxmemory调到2GB再用Nginx做upstream负载均衡\n"
        "K8s里给Pod加livenessProbe和HPA当CPU到70%时扩到8个replica\n"
        "前端用Vue3的ref()和onMounted()调axios.get拿JSON再交给ECharts画图\n"
        "最后在GitHub Actions里跑pytest和mypy通过后push到Harbor"
    ),
    "a language that nobody counted": made(
        lambda rng: " ".join(
            "".join(rng.choices("ka ngu tle wa qho mi zu ʻo rra ŋe".split(), k=rng.randint(1, 5)))
            for _ in range(rng.randint(8, 30))
        ).capitalize(),
        ". ",
        8,
    ),
}


@pytest.mark.parametrize("kind", POOLS)
def test_salad_is_found(kind):
    found = [any(salad_passages(salad(POOLS[kind], 400, seed))) for seed in range(40)]
    assert sum(found) >= 36


@pytest.mark.parametrize("kind", ODD_BUT_GOOD)
def test_odd_but_good_text_is_clean(kind):
    assert len(ODD_BUT_GOOD[kind]) >= 256
    assert not any(salad_passages(ODD_BUT_GOOD[kind]))
    assert not any(salad_passages(json.dumps({"text": ODD_BUT_GOOD[kind]}, ensure_ascii=False)))


def test_salad_alone_never_cuts():
    report = judge(salad(LATIN, 40_000))
    assert [finding.cause for finding in report.findings] == [Cause.TOKEN_SALAD]
    assert report.runaway is None


def test_salad_after_prose_is_placed_however_the_text_is_split():
    output = Output(2 * PROSE + salad(LATIN, 900), "", (), Finish.STOP, ChoiceUsage())
    whole, *streamed = (judge_in_pieces(output, WITH_TOOLS, [n]) for n in (10_000, 1, 7, 300))
    assert abs(whole.findings[0].offset - 2 * len(PROSE)) < 384
    assert all(report.findings == whole.findings for report in streamed)


@pytest.mark.parametrize("opening", [0, 100, 170, 260])
def test_a_clean_opening_does_not_hide_salad(opening):
    assert cause(PROSE[:opening] + salad(POOLS["latin and chinese"], 400)) is Cause.TOKEN_SALAD


def test_salad_is_clean_only_if_it_is_quoted_from_the_prompt():
    text = salad(LATIN, 500)
    assert cause("It says: " + text, ask="What does the log say?") is Cause.TOKEN_SALAD
    assert cause("It says: " + text, ask="What does the log say?\n" + text) is None
    assert cause(text, ask="Write me some gibberish.") is Cause.TOKEN_SALAD


def test_prose_is_spared_the_measure():
    assert plainly_clean(PROSE)
    assert plainly_clean("渡轮六点开，末班车在码头等。风大的时候，船要到早上才走。")
    assert not plainly_clean(salad(LATIN, 400))


@pytest.mark.parametrize("unit", [" ", "\n", "\ud800", "\U000e0041", "\0", "A", "\u0301"])
def test_any_character_can_be_measured(unit):
    assert not any(salad_passages(unit * 400))
