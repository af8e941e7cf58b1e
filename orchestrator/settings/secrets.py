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
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|SIGNATURE|(?<!TIK)TOKEN(?!S|IZ)"
    r"|(API|ACCESS|AUTH|PRIVATE)_?KEY|(^|_)(AUTH|AUTHORIZATION)(_|$)|(^|_)(KEY|PASS|PAT)$|_PWD$",
    re.IGNORECASE,
)
# Such a variable says something about a secret, as AUTH_USER does, and is none.
_ABOUT = re.compile(r"_(DIR|PATH|FILE|SOCK|HOST|PORT|USER|(USER)?NAME|TYPE|MODE|METHOD)$", re.I)
# A training script has many options about tokens and keys, so only an option's last word counts.
_OPTION = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|(api|access|auth)_?(key|token))$"
    r"|(^|_)(token|key|pwd|pat|auth|authorization|cookie)$|(db|sql|pg|redis|smtp|proxy)_?pass$",
    re.IGNORECASE,
)
# Most keys and tokens are the model's or the data's, unless one of these words precedes them.
_OF_A_SERVICE = re.compile(
    r"(^|_)(api|access|auth|secret|private|licen[cs]e|session|refresh|bearer|client|login|ssh|hf"
    r"|hub|huggingface|wandb|comet|neptune|mlflow|git|gh|github|gitlab|slack|openai|aws|s3|azure"
    r"|ngc|encryption|signing)_(\w+_)?(key|token)$|^\+*_*token$",
    re.IGNORECASE,
)
_OF_A_HASH = re.compile(r"(^|_)(cache|hash|build|run|data|dataset|model|config)_key$", re.I)
_RANDOM = re.compile(r"(?=[A-Za-z]{0,32}\d)(?=\d{0,32}[A-Za-z])[A-Za-z0-9]{16}|^[0-9a-f-]{36}$")
# A key in base64 may start with a slash too.
_PATH = re.compile(r"(~|\.\.?|/(Users|Volumes|[a-z][a-z0-9_.-]*))/")
_PASSWORD = re.compile("secret|pass|pwd", re.IGNORECASE)
_SWITCH = re.compile(r"|true|false|yes|no|on|off|none|null|auto|[01]|<.*>|\[[A-Z]+\]", re.I)
_NUMBER = re.compile(r"-?\d{0,5}(\.\d+)?(e-?\d+)?")
# Text for a shell or for Hydra to fill in.
_EXPANDED = re.compile(r"\$\{|^\$[A-Z_(]|^`")
_USER, _AT = r"(?:\$\{[\w.:]+\}|[\w.%+$-])", "@(?!sha256:)"
# Lengths are bounded, since these also run over logs.
_SURE_FORMS = tuple(
    map(
        re.compile,
        (
            r"(?<![A-Za-z0-9])(?P<secret>(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|sk-[A-Za-z0-9]{20,}"
            r"|(?:github_pat_|glpat-|sk-proj-|sk-ant-|xox[abprs]-|nvapi-|wandb_v1_|AIza)[\w-]{20,}"
            r"|A[KS]IA[A-Z0-9]{16}\b|dapi[0-9a-f]{32}|eyJ[\w-]{8,512}\.eyJ[\w-]+\.[\w-]+)",
            r"(?P<secret>-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]*-----)?)",
            r"\bBearer +(?P<secret>[\w.~+/=-]{6,})",
            # Before the @ of these schemes stands a user's or a container's name.
            r"(?<!ssh)(?<!sftp)(?<!docker)(?<!abfs)(?<!abfss)(?<!wasb)(?<!wasbs)"
            r"://(?P<secret>[^/\s:@]{1,512})(?::(?:x-oauth-basic)?)?@(?!sha256:)",
            rf"://{_USER}{{0,256}}:(?!\d+/)(?P<secret>[^\s@]{{1,512}}(?:@[^\s@/]{{1,64}})?){_AT}",
            r"(?i)[?&](?P<name>[\w-]{0,32}?(?:sig|signature|token|key|secret|pass|password|auth"
            r"|credential))=(?P<secret>[^&\s'\"#]+)",
        ),
    )
)
# Without a scheme before it, user:password@host can also be a name such as sweep:fsdp@h100.
_LOGIN = rf"(?<![^\s=,'\"]){_USER}{{1,64}}:(?P<secret>[^\s/]{{1,128}}){_AT}(?!\d+(?!\d|\.\d+\.))"
_FORMS = (*_SURE_FORMS, re.compile(_LOGIN))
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
    return is_named_secret(name, value) or any(_by_form(value))


def is_named_secret(name: str, value: str) -> bool:
    named = _VARIABLE.search(name) and not _ABOUT.search(name)
    return bool(named) and not _is_harmless(name, value, ("key",))


def is_secret_option(name: str, value: str) -> bool:
    """Of a script's or a function's argument."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name)
    named = _OPTION.search(name.replace(".", "_"))
    # In trainer.logger.token, the last part is the argument's name.
    own = "token" if name.endswith(".token") else name.replace(".", "_")
    return bool(named) and not _is_harmless(own, value, ("key", "token"))


def is_surely_secret(text: str) -> bool:
    """By a form that nothing else has."""
    return any(_by_form(text, _SURE_FORMS))


def _is_harmless(name: str, value: str, common: Collection[str]) -> bool:
    """A name whose last word is one of `common` needs a service, or a value that looks random."""
    doubtful = name.rpartition("_")[2].lower() in common and not _OF_A_SERVICE.search(name)
    if doubtful and (_OF_A_HASH.search(name) or not _RANDOM.search(value)):
        return True
    number = _NUMBER.fullmatch(value) and not _PASSWORD.search(name)
    return bool(_SWITCH.fullmatch(value) or number or "${" in value or _PATH.match(value))


Span = tuple[int, int, str]


def _by_form(text: str, forms: Sequence[re.Pattern[str]] = _FORMS) -> Iterator[Span]:
    for match in (match for form in forms for match in form.finditer(text)):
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
