"""Every labelled case through the repairer, in each API format that carries tool calls, whole and
streamed."""

from support.cases import assert_repaired_as_labelled, each_repair, parser_of, simulated_request
from support.clients import FORMATS
from support.in_process import RepairTransport


@each_repair(FORMATS)
def test_the_client_ends_with_the_cases_calls_and_text(case, api, stream):
    transport = RepairTransport(parser_of(case))
    turn = FORMATS[api]("http://127.0.0.1", simulated_request(case), stream, transport)
    assert_repaired_as_labelled(case, turn)

    verdict = case["expect"].get("verdict")
    if verdict == "clean":
        assert transport.delivered == transport.first_response
    if verdict:
        assert transport.repairer.judgement.verdict == verdict
