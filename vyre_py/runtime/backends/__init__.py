"""One `Backend` for each kind of device."""
