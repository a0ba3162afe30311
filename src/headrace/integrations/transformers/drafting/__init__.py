"""`draft=`: speculative decoding. A draft guesses the next tokens, and one pass of the model checks them all.

`speculation.py` has that loop, and `pacing.py` decides how many tokens to guess. The four kinds of draft are in
`lookup.py`, `quantized_copy.py`, `mtp.py` and `small_model.py`. `generate.py` and the server run the loop.
"""
