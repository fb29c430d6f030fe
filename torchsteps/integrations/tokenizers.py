"""The compiled tokenizers of Hugging Face."""


def is_compiled_tokenizer(cls: type) -> bool:
    """Each call sets its padding and truncation again, so what changes in one is no state."""
    return str(cls.__module__).partition(".")[0] == "tokenizers"
