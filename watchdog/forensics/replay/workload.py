"""The benchmarks import the agent's tools from here."""

from ..trials.workload import TOOLS as TOOLS
