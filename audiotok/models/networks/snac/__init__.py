"""SNAC's encoder (Siuzdak et al., "Multi-Scale Neural Audio Codec")."""
