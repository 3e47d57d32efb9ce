"""Source to PTX, PTX to machine code, and the disk cache for both."""
