"""The verdict on every labelled case in tests/data/cases."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.cases import (
    ALL_FILES,
    CASES,
    each_case,
    each_case_with_a_verdict,
    load_cases,
    output_of,
    parser_of,
)
from support.judging import judge_in_pieces, judge_whole


@each_case_with_a_verdict()
def test_a_case_gets_its_verdict(case):
    report = judge_whole(output_of(case), case["request"], parser_of(case))
    assert report.verdict == case["expect"]["verdict"]


@each_case(*ALL_FILES)
@settings(max_examples=6)
@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=5))
def test_the_report_does_not_depend_on_the_split(case, sizes):
    whole = judge_whole(output_of(case), case["request"], parser_of(case))
    assert judge_in_pieces(output_of(case), case["request"], sizes, parser_of(case)) == whole


def test_every_file_is_judged_and_every_id_names_one_case():
    assert {path.name for path in CASES.glob("*.jsonl")} == set(ALL_FILES)
    ids = [case["id"] for case in load_cases(*ALL_FILES)]
    assert len(set(ids)) == len(ids)
