"""What a running kernel changes: registers and memory."""
