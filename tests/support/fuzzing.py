"""Seeded damage to a sound document, or to its bytes."""

import copy

JUNK = [None, -1, 0, 1.5, True, "", "x", [], [None], [{}], {}, {"a": 1}, 2**63 - 1, 1e300]


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def misshapen(document, rng):
    """A copy in which one value is missing or of another kind."""
    document = copy.deepcopy(document)
    at, key = rng.choice(list(places(document)))
    if rng.random() < 0.2:
        del at[key]
    else:
        at[key] = copy.deepcopy(rng.choice(JUNK))
    return document


def damaged(data, rng):
    """The bytes cut short, or with a few of them changed, added or left out."""
    at = rng.randrange(len(data))
    if rng.random() < 0.2:
        return data[:at]
    return data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]
