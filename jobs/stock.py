"""A tool of your own. It runs in batchrun's process, outside the sandbox."""

import batchrun

SHELVES = {"hinge": 83, "bolt": 1250}


@batchrun.tool
def count_stock(item: str) -> str:
    """Look up how many of an item are in stock.

    Args:
        item: the item's name, in the singular
    """
    if item.lower() not in SHELVES:
        raise LookupError(f"there is no {item}; the items are {', '.join(SHELVES)}")
    return f"The number of {item}s in stock is {SHELVES[item.lower()]}."
