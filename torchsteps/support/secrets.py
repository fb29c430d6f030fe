"""Keeping tokens and passwords out of what is written down or shown.

Each pattern can begin only at the start of a word or uses up what it has read, so the time is linear in the text.
A group is repeated as ``(?>(...)*)``, because Python before 3.11.5 ends ``(...)*+`` at a wrong place.
"""

import enum
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "***"


class _Risk(enum.IntEnum):
    """What a name says of its value."""

    NONE = enum.auto()
    IF_RANDOM = enum.auto()  # sort_key, comet_key
    UNLESS_A_WORD = enum.auto()  # key
    UNLESS_A_SYMBOL = enum.auto()  # hub_token, image_token
    CERTAIN = enum.auto()  # password


_NAMES = {
    _Risk.CERTAIN: re.compile(
        r"(password|passwd|passphrase|(api|access|secret|private)_?key)s?(_id)?$"
        r"|(^|_)(pwd|secret|connection_string|(account|auth|wandb|openai|license|signing)_key)$"
    ),
    _Risk.IF_RANDOM: re.compile(r"(?<!^)_key$|(^|_)(pad|eos|bos|unk|sep|cls|mask|per|start|end|stop|blank)_token$"),
    _Risk.UNLESS_A_SYMBOL: re.compile(r"token$|(^|_)(pass|secrets|credentials?|auth|authorization|bearer|cookies?)$"),
    _Risk.UNLESS_A_WORD: re.compile(r"^key$"),
}
_LONGEST_NAME = 64  # Its end decides.
_NO_VALUE = ("", "none", "null", "true", "false", MASK)
_SYMBOL = re.compile(r"<[^<>]*>|\[\w{1,16}\]|.{1,3}|(?>(?:\W|\d{1,9}+(?!\d)|_)*)", re.DOTALL)  # or a list of numbers
_WORD = re.compile(r"[a-z_./]{1,24}")
_RANDOM = re.compile(r"(?=\D*+\d)(?=.*[A-Za-z0-9]{12})[\w+/=-]{20,}")

_KNOWN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_\w{16,}|github_pat_\w+|wandb_v1_\w+|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|(?:glpat-|xox[abprs]-|AIza)[\w-]{16,}|sk-(?:\w{1,15}-){0,4}[A-Za-z0-9_]{16}[\w-]*|eyJ[\w-]{8,512}\.eyJ[\w.-]+)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=PRIVATE KEY-----)(?>(?:\s|\\n)+)[\w+/=][\w+/=\s\\]*"
)
_URL = re.compile(r'://(?>(?:(?!://)[^\s"])*)')
_HOST_AND_PORT = re.compile(r"(?:[\w.-]++|\[[\w:]++\]):\d{1,5}(?:[/?#',;)]|$)")
_IN_QUERY = re.compile(r"(?<=[?&])([\w.-]++)=([^&#',;)]*)")
_SIGNATURE = re.compile(r"sig|code|key|.*signature", re.IGNORECASE)
_NAME_AND_SIGN = re.compile(
    r"""(?<![\w.-])(?!(?:pass|key|auth):)([\w.-]++)(?:(?:\\?["'])?[ \t]*+[=:](?!//|=)[ \t]*+|(?P<gap>[ \t]++)(?!--))"""
)
_VALUE = re.compile(
    r"""b?(?P<quote>\\?["'])(?P<quoted>(?>(?:(?!(?P=quote))\\?.)*))|\[[^\]]*+\]?|\([^)]*+\)?|\{[^}]*+\}?|"""
    r"""(?:(?:Bearer|Basic|Token) )?[^\s&;,"'})]*+"""
)

_met: set[str] = set()  # in settings, so that they are known again after an option such as -p


def masked(text: str) -> str:
    """Without what :func:`masked_by_form` finds, and without the value in ``password=x`` and the like."""
    text = masked_by_form(text)
    parts: list[str] = []
    done = place = 0
    while found := _NAME_AND_SIGN.search(text, place):
        place = found.end()
        is_prose = found["gap"] is not None and not found[1].startswith("--")
        if is_prose or (risk := _risk(found[1])) is _Risk.NONE:
            continue
        if risk is _Risk.IF_RANDOM and text.startswith(tuple("[({"), place):  # The names in there decide.
            continue
        value = _VALUE.match(text, place)
        assert value is not None
        start, place = value.span("quoted" if value["quote"] else 0)
        if _is_secret(text[start:place], risk):
            parts += [text[done:start], MASK]
            done = place
    return "".join([*parts, text[done:]])


def masked_by_form(text: str) -> str:
    """Without the credentials in URLs and the tokens that are known by their form. This suits any prose."""
    return _KNOWN.sub(MASK, _URL.sub(_masked_url, text))


def masked_text(name: str, text: str) -> str:
    """A text that a run reports. It may be a model's output, so only what is surely a secret goes."""
    return MASK if _risk(name) is _Risk.CERTAIN else masked_by_form(text)


def masked_arguments(arguments: Iterable[str]) -> list[str]:
    """A command line, in which a value may follow its option."""
    shown = []
    risk = _Risk.NONE  # by the option before the argument
    for argument in arguments:
        name, has_value, value = argument.partition("=")
        is_pair = has_value and re.fullmatch(r"[+\w./-]+", name)
        if argument in _met or (not argument.startswith("--") and _is_secret(argument, risk)):
            shown.append(MASK)
        elif is_pair and (value in _met or _is_secret(value, _risk(name))):
            shown.append(f"{name}={MASK}")
        else:
            shown.append(masked(argument))
        risk = _risk(argument) if argument.startswith("-") and not has_value else _Risk.NONE
    return shown


def masked_values(value: Any, risk: _Risk = _Risk.NONE) -> Any:
    """Settings at any depth. A name counts for all that is below it. An object whose text has a secret becomes text."""
    if isinstance(value, Mapping):
        return {
            masked_by_form(key) if isinstance(key, str) else key: masked_values(item, max(risk, _risk(str(key))))
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        items = [masked_values(item, risk) for item in value]
        is_command = all(type(item) is str for item in items) and any(item.startswith("-") for item in items)
        return type(value)(masked_arguments(items) if is_command else items)
    return _masked_leaf(value, risk)


def _masked_leaf(value: Any, risk: _Risk) -> Any:
    is_number = isinstance(value, numbers.Number) or hasattr(value, "ndim")
    if is_number and risk is not _Risk.CERTAIN:
        return value
    text = str(value)
    if _is_secret(text, risk):
        if not is_number:
            _met.add(text)
        return MASK
    shown = masked(text)
    return value if shown == text else shown


def _risk(name: str) -> _Risk:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name[-_LONGEST_NAME:]).strip("_").lower()
    return next((risk for risk, pattern in _NAMES.items() if pattern.search(words)), _Risk.NONE)


def _is_secret(value: str, risk: _Risk) -> bool:
    if risk is _Risk.NONE or value.lower() in _NO_VALUE:
        return False
    if risk is _Risk.CERTAIN:
        return True
    if risk is _Risk.IF_RANDOM:
        return _RANDOM.fullmatch(value) is not None
    if risk is _Risk.UNLESS_A_WORD and _WORD.fullmatch(value):
        return False
    return _SYMBOL.fullmatch(value) is None


def _masked_url(found: re.Match[str]) -> str:
    rest = found[0].removeprefix("://")
    login, has_login, _ = rest.partition("@")
    user, has_password, _ = login.partition(":")
    names_a_container = not has_password and found.string.endswith(("abfs", "abfss", "wasbs"), 0, found.start())
    if has_login and "/" not in user and not names_a_container and not _HOST_AND_PORT.match(rest):
        # A password may hold both / and @.
        rest = f"{user}:{MASK}@{rest.rpartition('@')[2]}" if has_password else MASK + rest.removeprefix(login)
    return f"://{_IN_QUERY.sub(_masked_query, rest)}"


def _masked_query(found: re.Match[str]) -> str:
    name, value = found.groups()
    return f"{name}={MASK}" if _SIGNATURE.fullmatch(name) or _is_secret(value, _risk(name)) else found[0]
