"""Memory, and the longest stall of the event loop, under many or huge requests."""

import contextlib
import subprocess
import sys

from support.large_requests import (
    REST,
    agent_request,
    crowd,
    cut_streams,
    is_salvaged,
    prose,
    with_bulk,
)

MIB = 1 << 20
# A process of its own asks the same event loop for a small answer again and again. The loop's own
# CPU time during a wait is what stalls a stream on a machine that has a core for it.
BYSTANDER = """
import http.client, select, sys, time
pid, port = sys.argv[1:]
cpu = lambda: int(open(f"/proc/{pid}/schedstat").read().split()[0]) / 1e6
connection, worst = http.client.HTTPConnection("127.0.0.1", int(port)), (0, 0)
print(flush=True)
while not select.select([sys.stdin], [], [], 0.002)[0]:
    before, began = cpu(), time.monotonic()
    connection.request("GET", "/livez")
    connection.getresponse().read()
    worst = max(worst[0], cpu() - before), max(worst[1], (time.monotonic() - began) * 1e3)
print("longest stall %.0f ms of CPU time, %.0f ms by the clock" % worst)
"""


@contextlib.contextmanager
def stalls(product):
    arguments = [sys.executable, "-c", BYSTANDER, str(product.pid), str(product.admin_port)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bystander:
        bystander.stdout.readline()
        yield
        print(" ", bystander.communicate()[0].decode().strip())


def cuts():
    for mode in "observe", "repair":
        print(f"800 streams with prompts of 400 KB ({800 * 400_000 / MIB:.0f} MiB) are cut, {mode}")
        grown, answers = cut_streams(800, 400_000, 30_000, mode, stalls)
        whole = sum(REST.encode() in answer for answer in answers)
        print(f"  grew by {grown / MIB:.0f} MiB, with the prompts; {whole} were continued")


def bulk():
    print("One request with 30 MB of {} in its metadata")
    grown, (answer,) = crowd([with_bulk(b'"metadata": %b', 30_000_000)], "1GiB", stalls)
    print(f"  grew by {grown / MIB:.0f} MiB; its leak is salvaged: {is_salvaged(answer)}")


def crowded():
    print("400 open requests of 4 MB, with a leak in each answer")
    grown, answers = crowd([agent_request(prose(4_000_000))] * 400, "1GiB", stalls)
    print(f"  grew by {grown / MIB:.0f} MiB; {sum(map(is_salvaged, answers))} were salvaged")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cuts", "bulk", "crowded"):
        {"cuts": cuts, "bulk": bulk, "crowded": crowded}[name]()
