"""The commands that a shell script names, and the files to which it redirects, as far as its text shows them."""

import re
from collections.abc import Iterator

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_COMMENT = re.compile(rf"({_QUOTED})|(?<![^\s;])#[^\n]*", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"""(?m)^([^#\n]*(?<!<)<<-? *['"\\]?(\w+).*\n)(?:.*\n)*?\t*\2$""")
_ARITHMETIC = re.compile(r"\$?\(\((?:[^()]|\([^()]*\))*\)\)")
_SUBSTITUTION = re.compile(r"\$\(([^()]*)\)|(?<!\\)`([^`]*)`")
_WORD = rf"""(?:{_QUOTED}|\$\{{[^}}]*\}}|[^\s;&|()<>'"\\])+"""
_TOKEN = re.compile(
    rf"\[\[\s.*?\s\]\]|\d*(?P<arrow>&?>[>|&]?|<[<>&]*)[ \t]*(?P<target>{_WORD})?|(?P<end>[\n;&|()])|(?P<word>{_WORD})",
    re.DOTALL,
)
_NO_FILE = re.compile(r"/dev/(null|stdout|stderr|tty|fd/\d+)")
_KEYWORD_OR_ASSIGNMENT = re.compile(r"if|then|elif|else|while|until|do|[!{]|\w+\+?=.*", re.DOTALL)
_RUNS_ITS_ARGUMENT = re.compile(
    r"exec|command|builtin|env|time|timeout|nohup|setsid|nice|ionice|stdbuf|numactl|taskset|xargs|eval|trap|source|\."
    r"|(ba|da|z)?sh|python[\d.]*|\$\w+|\$\{[^}]*\}"
)
_OPTION_OR_VALUE = re.compile(r"-.*|\d[\w.,-]*|[A-Z_]+|\{\}")


def commands_in(script: str) -> Iterator[str]:
    """Each from its program's name on, without quotes. `nohup rm x` also gives `rm x`, and a redirection `> FILE`."""
    script = _HERE_DOCUMENT.sub(lambda found: found[0] if re.search(r"\b(ba)?sh\s", found[1]) else found[1], script)
    script = _COMMENT.sub(lambda found: found[1] or "", script).replace("\\\n", "")
    script = _ARITHMETIC.sub("0", script)
    while found := _SUBSTITUTION.search(script):
        yield from commands_in(found[1] or found[2] or "")
        script = f"{script[: found.start()]}${{}}{script[found.end() :]}"
    words: list[str] = []
    for token in _TOKEN.finditer(f"{script}\n"):
        if token["word"]:
            words.append(_unquoted(token["word"]))
        elif token["end"]:
            yield from _commands_of(words)
            words = []
        elif token["target"] and ">" in token["arrow"]:
            target = _unquoted(token["target"])
            is_a_descriptor = token["arrow"].endswith("&") and re.fullmatch(r"\d*-?", target)
            if not (is_a_descriptor or _NO_FILE.fullmatch(target)):
                yield f"> {target}"


def _commands_of(words: list[str]) -> Iterator[str]:
    if words[:1] == ["function"]:
        words = words[2:]
    is_wrapped = False
    for place, word in enumerate(words):
        if _KEYWORD_OR_ASSIGNMENT.fullmatch(word) or (is_wrapped and _OPTION_OR_VALUE.fullmatch(word)):
            continue
        if is_wrapped and " " in word and re.search(r"\b(trap|eval|\w*sh .*-\w*c)$", " ".join(words[:place])):
            yield from commands_in(word)
            return
        yield " ".join([word.replace(" ", "_"), *words[place + 1 :]])
        only_looks_up = word == "command" and words[place + 1 : place + 2] in (["-v"], ["-V"])
        if only_looks_up or not _RUNS_ITS_ARGUMENT.fullmatch(word.rpartition("/")[2]):
            return
        is_wrapped = True


def _unquoted(word: str) -> str:
    return re.sub(_QUOTED, lambda found: found[0][1] if found[0][0] == "\\" else found[0][1:-1], word, flags=re.DOTALL)
