"""One description of an array, whatever its library, and an array of our own."""
