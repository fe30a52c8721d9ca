"""Mimi's encoder, as described in Défossez et al., "Moshi".

`encoder.py` joins the parts: the convolutions in `seanet.py` (or `seanet_cpu.py`), `transformer.py` and `quantizer.py`.
"""
