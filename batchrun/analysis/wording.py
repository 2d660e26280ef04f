"""Figures as people read them. A dash stands for one that is not known."""

UNKNOWN = "-"


def count(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value:,}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    # A run with one failure in ten thousand must not read as perfect.
    return f"{min(max(share, 0.001), 0.999):.1%}" if 0 < share < 1 else f"{share:.0%}"


def fraction(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.3f}"


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    return (
        f"${amount:,.2f}"
        if amount >= 1 or amount == 0
        else f"${amount:.{4 if amount >= 0.001 else 6}f}"
    )


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 1:
        return f"{value * 1000:.0f} ms"
    if value < 120:
        return f"{value:.1f} s"
    minutes, rest = divmod(round(value), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def savings(reused: int, tokens: int, usd: float | None) -> str:
    money = f" and {dollars(usd)}" if usd else ""
    return f"{reused:,} answer(s), which saved {tokens:,} tokens{money}"
