"""What an operation does besides giving its results."""

from enum import Flag, auto


class Effect(Flag):
    NONE = 0
    READS = auto()
    """Its results depend on memory."""
    WRITES = auto()
    ORDERS = auto()
    """It orders accesses or waits for something, so it must run even if its results are unused."""
    COLLECTIVE = auto()
    """Several threads must reach it together."""
    PRINTS = auto()
    TRAPS = auto()
    """It may stop its thread."""

    @property
    def must_run(self) -> bool:
        """Whether it matters even if nothing uses the results."""
        return bool(self & ~(Effect.READS | Effect.COLLECTIVE))
