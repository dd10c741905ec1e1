"""What a search was asked to do."""

import hashlib
import re
from dataclasses import dataclass, field
from itertools import pairwise

from ...checks.cache.reads import Source
from ...common.errors import UserError
from ...engine.command import option, url_of
from ..trials.sender import EngineAccess
from ..trials.workload import MAX_TOKENS, Workload
from .command_line import secrets_in, shown
from .methods import TRAITS, Method
from .suspects import Features, SuspectSetting, built_in_suspects


@dataclass(frozen=True, slots=True, kw_only=True)
class Bisection:
    command: tuple[str, ...] = field(repr=False)
    methods: tuple[Method, ...]
    named: tuple[SuspectSetting, ...] = ()
    capture: Workload | None = None
    tiers: tuple[Source, ...] = ()
    """The cache tiers that gave the incident's wrong reads."""
    router: str | None = None
    access: EngineAccess = field(default_factory=EngineAccess)
    concurrency: int = 80
    max_tokens: int = MAX_TOKENS
    trials: int | None = None
    """The most trials of one method on one launch. None leaves it to the method."""
    start_timeout: float = 1800.0

    def __post_init__(self) -> None:
        command = self.command
        if any(re.fullmatch(r"-[a-z]*c", a) and " --" in b for a, b in pairwise(command)):
            raise UserError(
                "flags inside a shell's -c text cannot be changed; give the engine's own command, "
                'or a script that passes "$@" on'
            )
        if option(command, "--nnodes") not in (None, "1"):
            raise UserError("an engine on several hosts cannot be launched from one of them")
        if option(command, "--disaggregation-mode") in ("prefill", "decode") and not self.router:
            raise UserError(NEEDS_ROUTER)
        try:
            url_of(command)
        except ValueError as error:
            raise UserError(str(error)) from None

    @property
    def url(self) -> str:
        return url_of(self.command)

    @property
    def secrets(self) -> set[str]:
        named = [w for s in self.named for w in (*s.edit.variables, *s.edit.add)]
        key = self.access.api_key
        return secrets_in([*self.command, *named]) | ({key} if key else set())

    @property
    def fingerprint(self) -> str:
        """A hash of the options that must be the same to resume a search. No key goes into it."""
        asked = (
            shown(self.command),
            [method.value for method in self.methods],
            [suspect.name for suspect in self.named],
            self.capture and self.capture.description,
            (self.router, self.concurrency, self.max_tokens, self.trials),
        )
        return hashlib.sha256(ascii(asked).encode()).hexdigest()[:10]

    def most_trials(self, method: Method) -> int:
        return self.trials or max(TRAITS[method].most_trials, self.least_trials(method))

    def least_trials(self, method: Method) -> int:
        """Enough requests for most of them to start at full load."""
        return 3 * self.concurrency if TRAITS[method].judges_chat else 1

    def suspects(
        self, features: Features, *methods: Method
    ) -> tuple[list[SuspectSetting], list[str]]:
        """The suspects that apply, and the names of those that are out of reach."""
        judges_chat = any(TRAITS[method].judges_chat for method in methods)
        found, stuck = built_in_suspects(self.command, features, judges_chat=judges_chat)
        known = {suspect.edit for suspect in found}
        return found + [suspect for suspect in self.named if suspect.edit not in known], stuck


NEEDS_ROUTER = (
    "a prefill or decode server answers only through its router; start the other server and the "
    "router, and give --router"
)
