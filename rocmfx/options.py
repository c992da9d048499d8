"""Options, from torch.compile's `options` and from `ROCMFX_*`, read as people type them."""

import ast
import fnmatch
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rocmfx import targets
from rocmfx.messages import unknown
from rocmfx.targets import Target

PREFIX = "ROCMFX_"
PROVIDERS = ("aiter", "gluon", "triton", "aten")
SELECTS = ("measure", "heuristic", "force")
QUANTIZERS = ("mxfp4_w4a16", "mxfp4_w4a4", "fp8_w8a16", "fp8_w8a8")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")

_FLAGS = {
    **dict.fromkeys(("true", "1", "on", "yes", "y"), True),
    **dict.fromkeys(("false", "0", "off", "no", "n"), False),
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

Reader = Callable[[Any, str], Any]
"""From what was typed, and the name under which it was typed, to the option's value."""


def _unquoted(text: str) -> str:
    """Without the quotes around it, which an env file or a second shell leaves in."""
    return re.sub(r"""\A(['"])((?:(?!\1).)*)\1\Z""", r"\2", text.strip()).strip()


def _word(given: Any) -> str:
    return str(given).strip().strip("'\"").lower()


def _flag(given: Any, name: str) -> bool:
    return _FLAGS[_one_of(_FLAGS)(given, name)]


def _one_of(valid: Iterable[str]) -> Reader:
    spellings = {word.replace("-", "_"): word for word in valid}

    def read(given: Any, name: str) -> str:
        if word := spellings.get(_word(given).replace("-", "_")):
            return word
        raise unknown(f"value of {name}", given, spellings.values())

    return read


def _optional(read: Reader) -> Reader:
    def read_optional(given: Any, name: str) -> Any:
        return None if _word(given) in ("", "none", "off", "false") else read(given, name)

    return read_optional


def _literal(text: str) -> Any:
    """JSON or Python, else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError):
            continue
    return text.strip()


def _texts(given: Any, name: str, separators: str = ",") -> tuple[str, ...]:
    if isinstance(given, str) and not isinstance(given := _as_list(given), list):
        given = re.split(f"[{separators}]", given)
    if not isinstance(given, list | tuple | set) or not all(isinstance(x, str) for x in given):
        raise ValueError(f"rocmfx: {name} must be a list of strings, not {given!r}")
    return tuple(filter(None, map(_unquoted, given)))


def _as_list(text: str) -> list[Any] | str:
    """`["a", "b"]` as a list. A glob such as `[01]` stays text."""
    parsed = _literal(text)
    is_list = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
    return parsed if is_list else text


def _providers(given: Any, name: str) -> tuple[str, ...]:
    words = _texts(given, name, separators=r",;\s\[\]")
    return tuple(dict.fromkeys(_one_of(PROVIDERS)(word, name) for word in words))


def _target(given: Any, name: str) -> Target:
    return given if isinstance(given, Target) else targets.named(_word(given))


def _bytes(given: Any, name: str) -> int | None:
    text = _word(given).replace("_", "").replace(",", "")
    if text in ("", "none", "off", "false"):
        return 0 if text in ("off", "false") else None
    if parts := re.fullmatch(r"(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*((?:[kmgt]i?)?)b?", text):
        return int(float(parts[1]) * _UNITS[parts[2]])
    raise ValueError(f"rocmfx: {name} must be a size such as 0, 500MB or 2GiB, not {given!r}")


def _folder(given: Any, name: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"rocmfx: {name} must be the path of a folder, not {given!r}")
    return Path(given).expanduser().absolute()


def _inductor(given: Any, name: str) -> dict[str, Any]:
    from rocmfx._torch.inductor import list_options

    if isinstance(given, str) and re.match(r"\s*[\w.-]+\s*=", given):
        pairs = (x.partition("=") for x in re.split(r",\s*(?=[\w.-]+\s*=)", given.rstrip(", ")))
        given = {key: _literal(text) for key, _, text in pairs}
    elif isinstance(given, str):
        given = _literal(given)
    if not isinstance(given, Mapping):
        example = "{'max_autotune': True} or max_autotune=True"
        raise ValueError(f"rocmfx: {name} must be a dict such as {example}, not {given!r}")
    settings = {str(key).strip().replace("-", "_"): setting for key, setting in given.items()}
    for key in settings.keys() - list_options():
        raise unknown("Inductor option", key, list_options())
    return {key: _inductor_setting(setting, key) for key, setting in settings.items()}


def _inductor_setting(given: Any, key: str) -> Any:
    """A word as the flag or number that the option takes. Inductor would take "off" for true."""
    from rocmfx._torch.inductor import types_of

    types, name = types_of(key), f"the Inductor option {key}"
    if not isinstance(given, str):
        return given
    if bool in types and _word(given) in _FLAGS:
        return _flag(given, name)
    if str in types or not types:
        return _unquoted(given)
    setting = None if _word(given) == "none" else _literal(_unquoted(given))
    if isinstance(setting, types) or (type(setting) is int and float in types):
        return setting
    if bool in types:
        return _flag(given, name)  # which raises, and names the nearest word
    raise ValueError(f"rocmfx: {name} takes a value of type {types[0].__name__}, not {given!r}")


def _option(default: Any, read: Reader) -> Any:
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class Options:
    """docs/options.md describes each. None stands for a default that depends on the device."""

    merge_linears: bool = _option(True, _flag)
    linear: bool = _option(True, _flag)
    linear_4bit: bool = _option(True, _flag)
    attention: bool = _option(True, _flag)
    grouped_conv: bool = _option(True, _flag)
    mxfp4_quant: bool = _option(True, _flag)
    providers: tuple[str, ...] = _option(PROVIDERS, _providers)
    select: str | None = _option(None, _optional(_one_of(SELECTS)))
    emulate: Target | None = _option(None, _optional(_target))
    quantize: str | None = _option(None, _optional(_one_of(QUANTIZERS)))
    exclude: tuple[str, ...] = _option((), _texts)
    max_packed_bytes: int | None = _option(None, _bytes)
    dump_dir: Path | None = _option(None, _optional(_folder))
    cache_dir: Path | None = _option(None, _optional(_folder))
    strict: bool = _option(False, _flag)
    mode: str | None = _option(None, _optional(_one_of(MODES)))
    inductor: Mapping[str, Any] | None = _option(None, _optional(_inductor))
    experts: bool = _option(True, _flag)
    linear_8bit: bool = _option(True, _flag)
    fusions: bool = _option(True, _flag)
    training: bool = _option(True, _flag)
    store_graphs: bool = _option(True, _flag)


def covers(glob: str, module: str) -> bool:
    """Whether a glob in `exclude` covers a module, by its own name or that of one around it."""
    parts = module.split(".")
    paths = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
    # The added dot lets "blocks.0.*" cover the block's own code too.
    return glob in paths or any(fnmatch.fnmatchcase(path, glob) for path in (*paths, module + "."))


Variables = tuple[tuple[str, str], ...]


def current_variables() -> Variables:
    """The `ROCMFX_*` variables that are set now, with their values."""
    return tuple(sorted(pair for pair in os.environ.items() if pair[0].startswith(PREFIX)))


def read_options(
    given: Mapping[str, Any] | None = None, environment: Variables | None = None
) -> Options:
    """The options in force: `given` wins over the variables. Bad ones raise ValueError."""
    readers = {option.name: option.metadata["read"] for option in fields(Options)}
    variables = {PREFIX + name.upper(): name for name in readers}
    typed: dict[str, tuple[Any, str]] = {}
    for variable, text in current_variables() if environment is None else environment:
        if variable not in variables:
            raise unknown("environment variable", variable, variables)
        if text := _unquoted(text):
            typed[variables[variable]] = text, variable
    for name, setting in (given or {}).items():
        if name not in readers:
            raise _unknown_option(name, readers)
        typed[name] = _unquoted(setting) if isinstance(setting, str) else setting, name
    return Options(**{name: readers[name](*pair) for name, pair in typed.items()})


def _unknown_option(name: str, valid: Iterable[str]) -> ValueError:
    from rocmfx._torch.inductor import list_options

    if name in list_options():
        mend = f'options={{"inductor": {{"{name}": ...}}}}'
        return ValueError(f"rocmfx: {name!r} is an option of Inductor's. Pass it as {mend}.")
    return unknown("option", name, valid)
