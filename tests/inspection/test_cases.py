from hypothesis import given, settings
from hypothesis import strategies as st

from support.cases import each_case, output_of
from support.judging import judge_in_pieces, judge_whole


@each_case()
def test_a_case_gets_its_verdict(case):
    assert judge_whole(output_of(case), case["request"]).verdict == case["expect"]["verdict"]


@each_case()
@settings(max_examples=6)
@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=5))
def test_the_report_does_not_depend_on_the_split(case, sizes):
    whole = judge_whole(output_of(case), case["request"])
    assert judge_in_pieces(output_of(case), case["request"], sizes) == whole
