"""Readies NumPy's matrix products in a process that will make many small ones."""

import functools

import numpy as np


@functools.cache
def warm_up_products() -> None:
    """Makes one large product, which maps the buffers in which OpenBLAS packs its operands.

    A small product leaves most of their pages untouched. In a virtual machine it then ran at a half to a
    quarter of its speed for good, probably as its kernel prefetches from those pages.
    """
    np.matmul(np.ones((256, 640), np.float32), np.ones((640, 640), np.float32))
