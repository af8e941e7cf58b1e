"""Recognises secrets by their name or their form, and the references that are stored for them."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ..errors import RequestError

REFERENCE = re.compile(r"\$\{secret:([A-Za-z_]\w*)\}")
HIDDEN = "(hidden)"
# Gets a secret's name, which may be empty, and its value. Returns what stands in its place.
StandIn = Callable[[str, str], str]

_VARIABLE = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|SIGNATURE|PRIVATE|TOKEN(?!S|IZ)"
    r"|(API|ACCESS|AUTH)_?KEY|(^|_)(AUTH|AUTHORIZATION)(_|$)|(^|_)(KEY|PASS|PAT)$|_PWD$",
    re.IGNORECASE,
)
# A training script has many options about tokens and keys, so only an option's last word counts.
_OPTION = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|(api|access|auth)_?(key|token))$"
    r"|(^|_)(token|key|pwd|pat|auth|authorization|cookie)$|(db|sql|pg|redis|smtp|proxy)_?pass$",
    re.IGNORECASE,
)
_OF_THE_DATA = re.compile(
    r"(^|_)(bos|eos|eot|pad|unk|sep|cls|class|mask|special|start|end|stop|next|per|image|video"
    r"|audio|prompt|placeholder|initializer|label|text|input|output|target|source|data|sort|group"
    r"|metric|loss|monitor|cache|model|state|dict|config|json|column|caption|split|task|id|index"
    r"|question|answer|chat|messages?|response|feature)s?_(token|key)$",
    re.IGNORECASE,
)
_PASSWORD = re.compile("secret|pass|pwd", re.IGNORECASE)
_SWITCH = re.compile(r"|true|false|yes|no|on|off|none|null|auto|[01]|<.*>|\[[A-Z]+\]", re.I)
_NUMBER = re.compile(r"-?\d{0,5}(\.\d+)?(e-?\d+)?")
# Text for a shell or for Hydra to fill in.
_EXPANDED = re.compile(r"\$\{|^\$[A-Z_(]|^`")
_USER, _AT = r"(?:\$\{[\w.:]+\}|[\w.%+$-])", "@(?!sha256:)"
# Lengths are bounded, since these also run over logs.
_FORMS = tuple(
    map(
        re.compile,
        (
            r"(?<![A-Za-z0-9])(?P<secret>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-[A-Za-z0-9]{20,}"
            r"|(?:github_pat_|glpat-|sk-proj-|sk-ant-|xox[abprs]-|nvapi-|wandb_v1_|AIza)[\w-]{20,}"
            r"|A[KS]IA[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|eyJ[\w-]{8,512}\.eyJ[\w-]+\.[\w-]+)",
            r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]*-----)?)",
            r"\bBearer +(?P<secret>[\w.~+/=-]{6,})",
            # Before the @ of these schemes stands a user's or a container's name.
            r"(?<!ssh)(?<!sftp)(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)"
            r"://(?P<secret>[^/\s:@]{1,512})(?::(?:x-oauth-basic)?)?@(?!sha256:)",
            rf"://{_USER}{{0,256}}:(?!\d+/)(?P<secret>[^\s@]{{1,512}}(?:@[^\s@/]{{1,64}})?){_AT}",
            rf"(?<![^\s=,'\"]){_USER}{{1,64}}:(?P<secret>[^\s/]{{1,128}}){_AT}(?!\d+(?!\d|\.\d+\.))",
            r"(?i)[?&](?P<name>[\w-]{0,32}?(?:sig|signature|token|key|secret|pass|password|auth"
            r"|credential))=(?P<secret>[^&\s'\"#]+)",
        ),
    )
)
# NAME=VALUE, --NAME VALUE and "NAME": VALUE, inside a longer text.
_NAMED = re.compile(
    r"(?<![\w.-])(?=(?P<name>--[\w.-]+(?= )|[\w.-]+(?==|[\"']:))(?:=| +|[\"']: *)"
    r"(?:\"(?P<double>[^\"]*)|'(?P<single>[^']*)|(?P<bare>(?!--)[^\s,;&\"'}]+)))"
)
_FLAG = re.compile(r"(?P<name>[\w.+-]+)=(?P<value>.*)|(?P<flag>--?[A-Za-z][\w.-]*)", re.DOTALL)


def reference(name: str) -> str:
    return f"${{secret:{name}}}"


def is_secret(name: str, value: str) -> bool:
    """Of an environment variable."""
    return is_named_secret(name, value) or has_secret_form(value)


def is_named_secret(name: str, value: str) -> bool:
    return bool(_VARIABLE.search(name)) and not _is_harmless(name, value)


def is_secret_option(name: str, value: str) -> bool:
    """Of a script's or a function's argument."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name)
    named = _OPTION.search(name) and not _OF_THE_DATA.search(name)
    return bool(named) and not _is_harmless(name, value)


def has_secret_form(text: str) -> bool:
    return any(_by_form(text))


def _is_harmless(name: str, value: str) -> bool:
    number = _NUMBER.fullmatch(value) and not _PASSWORD.search(name)
    return bool(_SWITCH.fullmatch(value) or number or "${" in value or _is_path(value))


def _is_path(value: str) -> bool:
    """A key in base64 may start with a slash too."""
    top = re.match(r"~/|\.\.?/|/[^/]+", value)
    return top is not None and os.path.exists(os.path.expanduser(top[0]))  # noqa: PTH110, PTH111


Span = tuple[int, int, str]


def _by_form(text: str) -> Iterator[Span]:
    for match in (match for form in _FORMS for match in form.finditer(text)):
        if not _EXPANDED.search(match["secret"]) and not match["secret"].endswith(HIDDEN):
            yield *match.span("secret"), match.groupdict().get("name", "")


def _by_name(text: str) -> Iterator[Span]:
    for match in _NAMED.finditer(text):
        group = next(own for own in ("double", "single", "bare") if match[own] is not None)
        if is_secret_option(match["name"], match[group]) and not _EXPANDED.search(match[group]):
            yield *match.span(group), match["name"]


def _replaced(text: str, spans: Sequence[Span], stand_in: StandIn) -> str:
    pieces, done = [], 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1], not span[2])):
        if end > done:
            pieces += [text[done:start], stand_in(name, text[max(start, done) : end])]
            done = end
    return "".join(pieces) + text[done:]


def without_secrets(text: str, stand_in: StandIn) -> str:
    """For a setting's value, which may be a whole command line."""
    return _replaced(text, [*_by_form(text), *_by_name(text)], stand_in)


def without_secret_arguments(arguments: Sequence[str], stand_in: StandIn) -> list[str]:
    kept, flag = [], None
    for word in arguments:
        match = _FLAG.fullmatch(word)
        if flag and not word.startswith("--") and is_secret_option(flag, word):
            kept.append(stand_in(flag, word))
        elif match and match["name"] and is_secret_option(match["name"], match["value"]):
            kept.append(f"{match['name']}={stand_in(match['name'], match['value'])}")
        else:
            kept.append(without_secrets(word, stand_in))
        flag = match["flag"] if match else None
    return kept


def shell_secrets(environ: Mapping[str, str], needed: Collection[str] = ()) -> dict[str, str]:
    """By value, the variables that hold a secret which no ordinary word could be taken for.

    Those in `needed` are known to be secrets, and only have to be longer than a small number.
    """
    found: dict[str, str] = {}
    for name, value in sorted(environ.items()):
        mixed = len(value) >= 6 and re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
        telling = (mixed or len(value) >= 12) and is_named_secret(name, value)
        if telling or (name in needed and len(value) >= 4):
            found.setdefault(value, name)
    return found


def with_references(text: str, names: Mapping[str, str]) -> str:
    """`names` has the variable for each value. A short value must stand as a word of its own."""
    present = sorted((value for value in names if value in text), key=len, reverse=True)
    if not present:
        return text
    alone = "(?<![A-Za-z0-9]){}(?![A-Za-z0-9])"
    values = "|".join((alone if len(own) < 7 else "{}").format(re.escape(own)) for own in present)
    return re.sub(
        rf"({values})|\$\{{[\w.:]*\}}", lambda m: reference(names[m[1]]) if m[1] else m[0], text
    )


def redacted(text: str, names: Mapping[str, str]) -> str:
    """For what a worker has printed or raised."""
    text = with_references(text, names)
    return _replaced(text, list(_by_form(text)), lambda *_: HIDDEN)


def variables_in(value: object) -> list[str]:
    """Those that the texts inside `value` refer to."""
    return sorted(set(REFERENCE.findall(repr(value))))


def refuse_unset(names: Collection[str]) -> None:
    if unset := [name for name in names if name not in os.environ]:
        raise RequestError(
            f"This run needs {' and '.join(unset)} from the environment, since secrets are not "
            f"saved. Set it in the shell: export {unset[0]}=VALUE"
        )


def revealed(value: Any) -> Any:
    """With the values of this process's variables in place of all references."""
    if isinstance(value, dict):
        return {key: revealed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(revealed, value))
    if not isinstance(value, str):
        return value
    refuse_unset(REFERENCE.findall(value))
    return REFERENCE.sub(lambda match: os.environ[match[1]], value)
