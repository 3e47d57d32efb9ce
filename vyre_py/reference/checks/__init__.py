"""Finds races, reads of unwritten memory and misused asynchronous operations."""
