"""From the typed form to flat code."""
