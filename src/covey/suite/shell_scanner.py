"""Cuts a shell script into words and operators, and finds how each placeholder in it is quoted.

Values never enter a script, only references to them do. So a mistake here could split a value into
words, but could not make the shell run it.
"""

import re

from msgspec import Struct

from covey.model.command import Quoting

PLACEHOLDER = b"\0"
_HERE_DOCUMENT = re.compile(rb"""<<(-?)[ \t]*((?:[^\s;&|<>()'"\\`]|\\.|'[^']*'|"[^"]*")+)""")
_KEYWORD = re.compile(rb"(case|esac)(?=[\s;)&|]|\Z)")
_BEFORE_COMMAND = re.compile(rb"(?:\A|[;&|(){!\n]|\b(?:then|do|else|elif|if|while|until|in))[ \t]*\Z")
_WITH_DEFAULT = re.compile(rb"\{\w+:?[-+=?]")
_OPERATOR = re.compile(rb";;&|;;|;&|&&|\|\||\|&|[;&|()\n]")
MAX_DEPTH = 100


class MisplacedPlaceholder(Exception):
    """A placeholder stands where no value can be put safely."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


class ShellToken(Struct):
    """A word or an operator. A redirection counts as a word."""

    text: bytes
    start: int
    end: int
    is_operator: bool = False
    substitutions: list[list["ShellToken"]] = []  # the tokens of each $(...) and `...` in it


def scan(texts: list[bytes]) -> tuple[list[Quoting], list[ShellToken]]:
    """Returns the quoting of the placeholder between each two texts, and the tokens of the whole script."""
    quotings: list[Quoting] = []
    return quotings, _ShellScanner(PLACEHOLDER.join(texts), quotings).commands(end=b"")


class _ShellScanner(Struct):
    """A cursor in a script, which appends to `quotings` for each placeholder that it passes."""

    script: bytes
    quotings: list[Quoting]
    depth: int = 0
    at: int = 0
    documents: list[tuple[bytes, bytes]] = []  # the dash and delimiter of each here-document that is still to come
    substitutions: list[list[ShellToken]] = []  # those of the word that is being read

    def take(self) -> bytes:
        self.at += 1
        return self.script[self.at - 1 : self.at]

    def misplaced(self, reason: str) -> MisplacedPlaceholder:
        return MisplacedPlaceholder(len(self.quotings), reason)

    def skip_to(self, end: bytes, quoting: Quoting) -> None:
        stop = self.script.find(end, self.at)
        stop = len(self.script) if stop < 0 else stop
        self.quotings += [quoting] * self.script.count(PLACEHOLDER, self.at, stop)
        self.at = stop

    def commands(self, end: bytes) -> list[ShellToken]:
        """Reads tokens up to the character `end`, or to the end of the script."""
        tokens: list[ShellToken] = []
        word: ShellToken | None = None
        parentheses = 0
        word_starts = True
        cases: list[int] = []  # the depth of parentheses at each open `case`
        while char := self.take():
            start = self.at - 1
            in_case_pattern = cases[-1:] == [parentheses]
            if char == end and (char == b"`" or not (parentheses or in_case_pattern)):
                break
            if operator := _OPERATOR.match(self.script, start):
                self.at = operator.end()
                tokens.append(ShellToken(operator[0], start, self.at, is_operator=True))
                if char == b"(":
                    parentheses += 1
                elif char == b")" and not in_case_pattern:
                    parentheses = max(0, parentheses - 1)
                elif char == b"\n":
                    self.here_documents()
                word = None
            elif char in b" \t":
                word = None
            elif char == b"#" and word_starts:
                self.skip_to(b"\n", Quoting.COMMENT)
            elif word is None and self.script.startswith(b"\\\n", start):
                self.at += 1
                continue
            else:
                if word is None or (char in b"<>" and not self.script[word.start : start].isdigit()):
                    word = ShellToken(b"", start, start)
                    tokens.append(word)
                self.substitutions = word.substitutions
                keyword = word_starts and self.keyword(start)
                if keyword:
                    cases = [*cases, parentheses] if keyword == b"case" else cases[:-1]
                elif char in b"<>":
                    self.redirection(start)
                else:
                    self.word_part(char, Quoting.BARE, quoted=False)
                word.end = min(self.at, len(self.script))
            word_starts = char in b" \t\n;&|()<>"
        for token in tokens:
            token.text = self.script[token.start : token.end]
        return tokens

    def substitution(self, end: bytes) -> None:
        of_the_word = self.substitutions
        of_the_word.append(self.commands(end))
        self.substitutions = of_the_word

    def redirection(self, start: int) -> None:
        if self.script.startswith(b"<<<", start):
            self.at += 2
        elif document := _HERE_DOCUMENT.match(self.script, start):
            if PLACEHOLDER in document[2]:
                raise self.misplaced("cannot name the end of a here-document")
            self.documents.append((document[1], document[2]))
            self.at = document.end()
        elif self.script.startswith((b">&", b"<&", b">|", b">>", b"<>"), start):
            self.at += 1

    def keyword(self, start: int) -> bytes | None:
        """Returns `case` or `esac` if it stands here as a keyword."""
        keyword = _KEYWORD.match(self.script, start)
        return keyword[1] if keyword and _BEFORE_COMMAND.search(self.script[max(0, start - 80) : start]) else None

    def word_part(self, char: bytes, quoting: Quoting, quoted: bool) -> None:
        """Reads the part of a word that begins with `char`."""
        if char == PLACEHOLDER:
            self.quotings.append(quoting)
        elif char == b"\\":
            if self.take() == PLACEHOLDER:
                raise self.misplaced("follows a backslash; double the backslash, or the braces to mean the text")
        elif char == b"'" and not quoted:
            self.skip_to(b"'", Quoting.SINGLE)
            self.at += 1
        elif char in b'"`$':
            if self.depth > MAX_DEPTH and PLACEHOLDER in self.script[self.at :]:
                raise self.misplaced("is nested too deeply")
            if self.depth <= MAX_DEPTH:
                self.depth += 1
                self.nested(char, quoting, quoted)
                self.depth -= 1

    def nested(self, char: bytes, quoting: Quoting, quoted: bool) -> None:
        """Reads what a double quote, a backquote or a $ has opened."""
        in_arithmetic = quoting is Quoting.ARITHMETIC
        if char == b"`":
            start = self.at
            first = len(self.quotings)
            self.substitution(b"`")
            if len(self.quotings) > first and re.search(rb'\\["`]', self.script[start : self.at]):
                reason = "stands in backquotes with escaped quotes, which shells read differently; use $(...)"
                raise MisplacedPlaceholder(first, reason)
        elif char == b'"':
            if quoting is not Quoting.DOUBLE:  # in a here-document it is plain text
                self.until(b'"', quoting if in_arithmetic else Quoting.DOUBLE, quoted=True)
        elif self.script.startswith(b"((", self.at):
            self.arithmetic()
        elif self.script.startswith(b"(", self.at):
            self.at += 1
            self.substitution(b")")
        elif self.script.startswith(b"{", self.at):
            # In "${x:-word}" the word is quoted already, and ksh would take further quotes to undo that.
            inherits = in_arithmetic or (quoting is Quoting.DOUBLE and _WITH_DEFAULT.match(self.script, self.at))
            self.until(b"}", quoting if inherits else Quoting.EXPANSION, quoted)

    def until(self, end: bytes, quoting: Quoting, quoted: bool) -> None:
        while (char := self.take()) and char != end:
            self.word_part(char, quoting, quoted)

    def arithmetic(self) -> None:
        parentheses = 0
        while char := self.take():
            parentheses += (char == b"(") - (char == b")")
            if not parentheses:
                return
            self.word_part(char, Quoting.ARITHMETIC, quoted=True)

    def here_documents(self) -> None:
        """Reads the bodies of the here-documents that the line before has announced."""
        documents = self.documents
        self.documents = []
        for dash, word in documents:
            delimiter = re.sub(rb"""['"\\]""", b"", word)
            last_line = re.compile(rb"^%s%s$" % (rb"\t*" if dash else b"", re.escape(delimiter)), re.MULTILINE)
            end = last_line.search(self.script, self.at)
            body = self.script[self.at : end.start() if end else None]
            if delimiter == word:
                _ShellScanner(body, self.quotings, self.depth).until(b"", Quoting.DOUBLE, quoted=True)
            elif PLACEHOLDER in body:
                raise self.misplaced("stands in a quoted here-document, where nothing is filled in; drop the quotes")
            self.at = end.end() + 1 if end else len(self.script)
