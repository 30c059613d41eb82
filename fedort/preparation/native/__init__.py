"""The passes that put fedort's own kernels in place of standard operators. They are for speed alone."""
