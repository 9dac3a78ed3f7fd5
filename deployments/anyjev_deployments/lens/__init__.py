"""A model cut after one of its blocks, with a fitted map in place of the rest. It needs torch."""
