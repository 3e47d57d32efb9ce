"""From PTX text to opcodes, operands and basic blocks."""
