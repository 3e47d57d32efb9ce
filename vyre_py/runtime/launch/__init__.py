"""One description of a launch, and the checks and the fast path that come from it."""
