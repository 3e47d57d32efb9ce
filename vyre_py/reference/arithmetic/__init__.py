"""What each operation computes. It shares nothing with the simulator's arithmetic."""
