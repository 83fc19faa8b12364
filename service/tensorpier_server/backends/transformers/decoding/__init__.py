"""The parts of a decoder's step: paged attention, graphs and sampling."""
