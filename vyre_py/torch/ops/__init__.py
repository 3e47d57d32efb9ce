"""The operators of a model besides its products and attention. Each family is a module and a .vyre file."""
