"""The functions of `reference`, on a GPU."""

from .triton.permute import combine, dispatch, row_products
from .triton.select import compact, select, topk
from .triton.sort import align, expt_data, route, sort
