from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_watchdog.inspection.inspector import inspect_output
from support.cases import context_of, each_case, output_of
from support.judging import judge_in_pieces


@each_case()
def test_a_case_gets_its_verdict(case):
    assert (
        inspect_output(output_of(case), context_of(case["request"])).verdict
        == case["expect"]["verdict"]
    )


@each_case()
@settings(max_examples=6)
@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=5))
def test_the_report_does_not_depend_on_the_split(case, sizes):
    whole = inspect_output(output_of(case), context_of(case["request"]))
    assert judge_in_pieces(output_of(case), case["request"], sizes) == whole
