"""Parses a shell script's tokens into lists, pipelines and commands, as POSIX's grammar has them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from covey.suite.shell_scanner import MAX_DEPTH, ShellToken

_SEPARATORS = (b";", b"&", b"\n")
_CASE_ENDS = (b";;", b";&", b";;&")
_CLOSERS = (b")", b"}", b"then", b"elif", b"else", b"fi", b"do", b"done", b"esac", b"", *_CASE_ENDS)
_REDIRECTION = re.compile(rb"[0-9]*(?:<<-?|<<<|[<>]&|>\||>>|<>|[<>])")

Role = Literal["condition", "branch", "loop", "call"]
"""What becomes of the status of a list within a command.

A condition's is tested. A branch's is the command's own, and so is that of a loop's last turn. A call (a subshell, a
function or a substitution) returns its status as a program does.
"""


class ShellSyntaxError(Exception):
    """The script does not follow the grammar. The argument is the offset of the flaw."""


class ShellCommand(Struct):
    """A simple command, which has words, or a compound one, which has lists."""

    start: int
    end: int
    words: list[ShellToken] = []  # without its redirections
    lists: list[tuple[Role, list[AndOrList]]] = []
    substitutions: list[tuple[ShellToken, list[AndOrList]]] = []  # each $(...) with the word that it stands in


class Pipeline(Struct):
    """One command, or several joined by |."""

    stages: list[ShellCommand]
    is_negated: bool


class AndOrList(Struct):
    """A statement of pipelines joined by && and ||. An operator stands between each two."""

    pipelines: list[Pipeline]
    operators: list[bytes] = []
    in_background: bool = False

    @property
    def start(self) -> int:
        return self.pipelines[0].stages[0].start

    @property
    def end(self) -> int:
        return self.pipelines[-1].stages[-1].end


def parse(tokens: list[ShellToken], depth: int = 0) -> list[AndOrList]:
    """Returns the statements of a script. Raises ShellSyntaxError."""
    parser = _ShellParser(tokens, depth)
    statements = parser.statements()
    parser.expect(b"")
    return statements


def pipelines_in(statements: list[AndOrList]) -> Iterator[Pipeline]:
    """Yields every pipeline at any depth, the outer ones first."""
    for statement in statements:
        for pipeline in statement.pipelines:
            yield pipeline
            for stage in pipeline.stages:
                for _, inner in (*stage.lists, *stage.substitutions):
                    yield from pipelines_in(inner)


class _ShellParser:
    """A recursive descent parser, with a method for each rule of the grammar."""

    def __init__(self, tokens: list[ShellToken], depth: int) -> None:
        end = tokens[-1].end if tokens else 0
        self._tokens = [*tokens, ShellToken(b"", end, end, is_operator=True)]
        self._next = 0
        self._depth = depth

    def peek(self, ahead: int = 0) -> ShellToken:
        return self._tokens[min(self._next + ahead, len(self._tokens) - 1)]

    def take(self) -> ShellToken:
        token = self.peek()
        if not token.text:
            raise ShellSyntaxError(token.start)
        self._next += 1
        return token

    def accept(self, *texts: bytes) -> bool:
        """Takes the next token if it is one of these, and says whether it was."""
        is_there = self.peek().text in texts
        if is_there:
            self._next += 1
        return is_there

    def expect(self, text: bytes) -> None:
        if not self.accept(text):
            raise ShellSyntaxError(self.peek().start)

    def skip_newlines(self) -> None:
        while self.accept(b"\n"):
            pass

    def statements(self) -> list[AndOrList]:
        found: list[AndOrList] = []
        self.skip_newlines()
        while self.peek().text not in _CLOSERS:
            found.append(self.and_or())
            found[-1].in_background = self.peek().text == b"&"
            if not self.accept(*_SEPARATORS):
                break
            self.skip_newlines()
        return found

    def and_or(self) -> AndOrList:
        statement = AndOrList([self.pipeline()])
        while self.peek().text in (b"&&", b"||"):
            statement.operators.append(self.take().text)
            self.skip_newlines()
            statement.pipelines.append(self.pipeline())
        return statement

    def pipeline(self) -> Pipeline:
        is_negated = self.accept(b"!")
        stages = [self.command()]
        while self.accept(b"|", b"|&"):
            self.skip_newlines()
            stages.append(self.command())
        return Pipeline(stages, is_negated)

    def command(self) -> ShellCommand:
        first = self._next
        command = ShellCommand(start=self.peek().start, end=self.peek().start)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ShellSyntaxError(command.start)
        self.compound(command)
        while not self.peek().is_operator and not (command.lists and self.peek().text in _CLOSERS):
            self.word(command)
        self._depth -= 1
        if self._next == first:
            raise ShellSyntaxError(command.start)
        command.end = self._tokens[self._next - 1].end
        return command

    def word(self, command: ShellCommand) -> None:
        token = self.take()
        command.substitutions += [(token, parse(inner, self._depth)) for inner in token.substitutions]
        redirection = _REDIRECTION.match(token.text)
        if not redirection:
            command.words.append(token)
        elif redirection.end() == len(token.text) and not self.peek().is_operator:
            self.take()

    def compound(self, command: ShellCommand) -> None:
        """Reads a compound command or a function's definition, if one comes next."""
        token = self.peek()
        if self.is_at_arithmetic():
            self.skip_through(b"(", b")", command)
        elif token.text == b"[[":
            self.skip_through(b"[[", b"]]", command)
        elif self.accept(b"("):
            self.part(command, "call", b")")
        elif self.accept(b"{"):
            self.part(command, "branch", b"}")
        elif self.accept(b"if"):
            self.if_clause(command)
        elif self.accept(b"while", b"until"):
            self.part(command, "condition", b"do")
            self.part(command, "loop", b"done")
        elif self.accept(b"for"):
            while self.take().text not in (b";", b"\n") and self.peek().text != b"do":
                pass
            self.skip_newlines()
            self.expect(b"do")
            self.part(command, "loop", b"done")
        elif self.accept(b"case"):
            self.case_clause(command)
        elif self.accept(b"function") or (not token.is_operator and self.peek(1).text == b"("):
            self.take()
            if self.accept(b"("):
                self.expect(b")")
            self.skip_newlines()
            command.lists.append(("call", [AndOrList([Pipeline([self.command()], is_negated=False)])]))

    def is_at_arithmetic(self) -> bool:
        """Tells ((1 | 2)) from two subshells as bash does: both pairs of parentheses must touch."""
        if self.peek().text != b"(" or self.peek(1).text != b"(" or self.peek(1).start != self.peek().end:
            return False
        ahead = 1
        depth = 1
        while depth and self.peek(ahead).text:
            ahead += 1
            depth += (self.peek(ahead).text == b"(") - (self.peek(ahead).text == b")")
        return self.peek(ahead + 1).text == b")" and self.peek(ahead + 1).start == self.peek(ahead).end

    def part(self, command: ShellCommand, role: Role, closer: bytes) -> None:
        command.lists.append((role, self.statements()))
        self.expect(closer)

    def if_clause(self, command: ShellCommand) -> None:
        while True:
            self.part(command, "condition", b"then")
            command.lists.append(("branch", self.statements()))
            if not self.accept(b"elif"):
                break
        if self.accept(b"else"):
            command.lists.append(("branch", self.statements()))
        self.expect(b"fi")

    def case_clause(self, command: ShellCommand) -> None:
        self.take()
        self.skip_newlines()
        self.expect(b"in")
        self.skip_newlines()
        command.lists.append(("branch", []))
        while not self.accept(b"esac"):
            while self.take().text != b")":
                pass
            command.lists.append(("branch", self.statements()))
            if self.peek().text != b"esac" and not self.accept(*_CASE_ENDS):
                raise ShellSyntaxError(self.peek().start)
            self.skip_newlines()

    def skip_through(self, opener: bytes, closer: bytes, command: ShellCommand) -> None:
        """Skips a test or arithmetic of bash and ksh, within which | and && are no shell operators."""
        command.words.append(self.take())
        depth = 1
        while depth:
            text = self.take().text
            depth += (text == opener) - (text == closer)
