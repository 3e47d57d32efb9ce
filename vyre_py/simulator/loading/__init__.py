"""Puts functions and variables together as a module that can be launched."""
