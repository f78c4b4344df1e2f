"""Splits a command into the calls that it makes. What only a shell could work out keeps its `$`."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import PurePosixPath

# The words of one simple command.
Call = Sequence[str]

SHELLS = ("sh", "bash", "dash", "zsh")
_KEYWORDS = ("if", "then", "else", "elif", "while", "until", "do", "!", "{")
# Their arguments may name a program that they do not run.
_ONLY_MENTION = (
    *("echo", "printf", "which", "type", "command", "test", "[", "[[", "for", "export"),
    *("grep", "pgrep", "pkill", "ls", "cat", "cd", "mkdir", "cp", "mv", "rm", "chmod", "pip", "pip3"),
)
_SEPARATORS = ";&|()\n"
_SUBSTITUTION = re.compile(r"\$\([^()]*\)|`[^`]*`")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_LONGEST_SCRIPT = 1 << 16


def calls_in(command: str | Sequence[str], depth: int = 3) -> Iterator[Call]:
    """A string is a shell script. The script of `bash -c` is looked into as well."""
    for words in _split(command[:_LONGEST_SCRIPT]) if isinstance(command, str) else [list(command)]:
        start = (
            place for place, word in enumerate(words) if not (word in _KEYWORDS or _ASSIGNMENT.match(word))
        )
        if not (call := words[next(start, len(words)) :]):
            continue
        shell = next((place for place, word in enumerate(call) if name_of(word) in SHELLS), len(call))
        if depth and (script := _inline_script(call[shell:])):
            yield call[: shell + 1]
            yield from calls_in(script, depth - 1)
        else:
            yield call


def name_of(word: str) -> str:
    return PurePosixPath(word).name


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[0-9.]*t?|\$\{?PYTHON\w*\}?", name_of(word)))


def runs_its_arguments(call: Call) -> bool:
    return name_of(call[0]) not in _ONLY_MENTION and "install" not in call[1:4]


def _inline_script(shell: Call) -> str | None:
    options = takewhile(lambda pair: pair[0].startswith("-"), pairwise(shell[1:]))
    return next((script for flag, script in options if re.fullmatch(r"-[a-z]*c", flag)), None)


def _split(script: str) -> Iterator[list[str]]:
    text = re.sub(r"(?m)(^|[ \t])#.*", "", script.replace("\r\n", "\n")).replace("\\\n", " ")
    for _ in range(3):
        text = _SUBSTITUTION.sub("$_", text)
    try:
        tokens = _tokens(text)
    except ValueError:  # a stray quote, as in a here-document
        tokens = []
        for line in text.splitlines():
            with suppress(ValueError):
                tokens += [*_tokens(line), "\n"]
    words: list[str] = []
    for token in (*tokens, "\n"):
        if token and not token.strip(_SEPARATORS):
            yield words
            words = []
        else:
            words.append(token)


def _tokens(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    return list(lexer)
