"""The passes over the middle IR. `mir.pipeline` gives their order."""
