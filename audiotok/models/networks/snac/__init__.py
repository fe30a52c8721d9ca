"""SNAC's encoder, as described in Siuzdak et al., "Multi-Scale Neural Audio Codec"."""
