"""Figures as people read them. A dash stands for one that is not known."""

UNKNOWN = "-"


def count(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def several(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or noun + 's'}"


def _fixed(value: float, places: int) -> str:
    """A half rounds up, whichever side of it the float fell. The page's script does the same."""
    return f"{(value * 10**places + 0.500001) // 1 / 10**places:,.{places}f}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    # A run with one failure in ten thousand must not read as perfect.
    return f"{_fixed(min(max(100 * share, 0.1), 99.9), 1)}%" if 0 < share < 1 else f"{share:.0%}"


def fraction(value: float | None) -> str:
    return UNKNOWN if value is None else _fixed(value, 3)


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return "$" + _fixed(amount, 2 if amount >= 1 or amount == 0 else 4 if amount >= 0.001 else 6)


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 1:
        return f"{int(value * 1000 + 0.500001)} ms"
    if value < 120:
        return f"{_fixed(value, 1)} s"
    minutes, rest = divmod(int(value + 0.5), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def savings(reused: int, tokens: int, usd: float | None) -> str:
    money = f" and {dollars(usd)}" if usd else ""
    return f"{reused:,} answer(s), which saved {tokens:,} tokens{money}"
