"""A kernel as the interpreter sees it: its code, its threads, and the wording of its faults."""
