"""What threads do to memory and to each other."""
