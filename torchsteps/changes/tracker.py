from ..checkpoint.attributes.saving import Loss  # noqa
