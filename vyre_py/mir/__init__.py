"""The middle IR: structured, target-neutral SSA. `docs/architecture.md` describes it."""
