"""`python -m sglang_watchdog` is the `sglang-watchdog` command."""

from .cli.main import main

main()
