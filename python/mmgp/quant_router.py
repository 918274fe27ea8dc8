"""Only the older package of this name has this module."""

from mmgp.offload.migration import explain

raise ImportError(explain("quant_router"))
