"""From files to samples, and from samples to spectra."""
