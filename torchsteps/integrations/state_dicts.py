"""The libraries whose classes save their own insides, or leave them out on purpose."""

MODULES_WITH_WHOLE_STATE_DICTS = ("torchdata.", "torchmetrics.metric.", "torchmetrics.collections.")
