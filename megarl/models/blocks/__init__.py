"""The kinds of block that models are made of, one in each file. `block.py` says what a kind must state."""
