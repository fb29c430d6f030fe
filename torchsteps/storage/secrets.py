"""Keeping tokens and passwords out of what is written down or shown."""

import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|pwd|pass|secrets?|credentials?|auth|authorization|apikey|bearer|cookie)$"
    r"|(^|_)(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)(?<!per_)token$"
    r"|^key$|(api|access|secret|private|account|auth|wandb|openai|license|signing)_key(_id)?$|connection_string$"
)
_IN_QUERY = re.compile(r"sig|signature|x_\w+_signature|code")
_KNOWN = re.compile(r"\b(hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_\w{16,}|github_pat_\w+|(AKIA|ASIA)[A-Z0-9]{16})")
_USER = re.compile(r"(://)([^/\s:@]*:)?([^\s]*?)@(?=[^@/\s]*(/|$|\s))")
_PAIR = re.compile(r"""([\w.-]+)(["']?\s*[=:]\s*["']?)(?!//)((Bearer |Basic )?[^\s&;,"'}=]+=*(?![^\s&;,"'}]))""")


def is_secret(name: str) -> bool:
    return _NAME.search(_words(name)) is not None


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).strip("_").lower()


def masked(text: str) -> str:
    """Without the password of a URL, the values of secret names, and tokens that are known by their form."""

    def user(found: re.Match[str]) -> str:
        is_path = not found[2] and ("/" in found[3] or text[: found.start()].endswith(("abfs", "abfss", "wasbs")))
        return found[0] if is_path else f"://{found[2] or ''}{MASK}@"

    def pair(found: re.Match[str]) -> str:
        is_in_query = found.string[: found.start()].endswith(("?", "&")) and _IN_QUERY.fullmatch(_words(found[1]))
        return found[1] + found[2] + (MASK if is_secret(found[1]) or is_in_query else found[3])

    return _KNOWN.sub(MASK, _PAIR.sub(pair, _USER.sub(user, text)))


def masked_arguments(arguments: Iterable[str]) -> list[str]:
    """A command line, in which a value may follow its option."""
    shown, follows = [], False
    for argument in arguments:
        name, has_value, _ = argument.partition("=")
        if follows and not argument.startswith("--"):
            shown.append(MASK)
        else:
            is_pair = has_value and re.fullmatch(r"[+\w.-]+", name) and is_secret(name)
            shown.append(f"{name}={MASK}" if is_pair else masked(argument))
        follows = argument.startswith("-") and not has_value and is_secret(argument)
    return shown


def masked_values(value: Any, name: str = "") -> Any:
    """JSON data."""
    if is_secret(name) and not isinstance(value, (bool, type(None))):
        return MASK
    if isinstance(value, dict):
        return {key: masked_values(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return masked_arguments(value) if all(type(x) is str for x in value) else list(map(masked_values, value))
    return masked(value) if isinstance(value, str) else value
