"""Chooses the lexemes of a grammar that was written without any.

llguidance is quick because a lexer takes most bytes, and its parser sees only whole lexemes. But
the lexer is greedy and never goes back. In `root ::= (name "\\n" root)?` with
`name ::= [a-z] [ \\n]*`, a lexeme `name` would swallow every line break, and no reply could go on.

So each part without recursion starts as one lexeme, and one that could swallow what may follow a
match, its own or a rival's, is split into its children until none can. The test errs only towards
splitting, which costs time and never changes the language.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Literal, TypeAlias

from cuca.chat.interrupt import checkpoint

LAST_CHARACTER = 0x10FFFF
_MOST_STEPS = 1_000_000  # of the search, about a second; past it, each character is a lexeme
_MOST_BITS = 1 << 27  # of one set for each node, likewise
# A set of characters is an int, with a bit for each run of them that no class tells apart. This bit
# stands for the start of the text, or a token.
_EDGE = 1


@dataclass(eq=False)
class Node:
    """A grammar is a graph of these. A rule is a node with several parents."""

    kind: Literal["class", "token", "sequence", "choice", "repeat"]
    children: list[Node] = field(default_factory=list)
    lark: str = ""  # of a class, a token or a literal, which need no definition
    ranges: list[tuple[int, int]] = field(default_factory=list)  # of a class, inclusive
    negated: bool = False
    least: int = 0  # of a repeat
    most: int | None = None


# What is left of a match: the nodes that are under way, outermost first, each with its progress.
_State: TypeAlias = tuple[tuple[Node, int], ...]


def reachable(roots: list[Node], leaves: Collection[Node] = ()) -> list[Node]:
    """Children before their parents, but for recursion. It does not look inside `leaves`."""
    order: list[Node] = []
    seen, top = set[Node](), Node("choice", roots)
    path = [(top, iter(roots))]
    while path:
        child = next(path[-1][1], None)
        if child is None:
            order.append(path.pop()[0])
        elif child not in seen:
            seen.add(child)
            path.append((child, iter(() if child in leaves else child.children)))
    return order[:-1]


def lexemes(root: Node) -> dict[Node, None]:
    """The nodes that the lexer matches whole, as an ordered set."""
    nodes, whole = reachable([root]), set[Node]()
    for node in nodes:
        if node.kind != "token" and whole.issuperset(node.children):
            whole.add(node)
    if root in whole:
        return {root: None}
    try:
        search = _Search(nodes)
        while True:
            chosen = [node for node in reachable([root], whole) if node in whole]
            if not (greedy := search.too_greedy(chosen)):
                return dict.fromkeys(chosen)
            whole -= greedy
    except _TooLong:
        return dict.fromkeys(node for node in nodes if node.kind == "class")


class _TooLong(Exception):
    pass


class _Search:
    def __init__(self, nodes: list[Node]) -> None:
        """`nodes` end with the root."""
        self._nodes, self._steps = nodes, 0
        # A pass over the graph, in steps. An edge costs far less than a step of a match.
        self._size = 1 + sum(1 + len(node.children) for node in nodes) // 4
        self._empty: set[Node] = set()  # those that can match no text
        # For each node, the characters that its matches can hold.
        self._within: dict[Node, int] = defaultdict(int, _character_sets(nodes))
        self._moves: dict[_State, tuple[bool, list[tuple[int, _State]]]] = {}
        for _ in self._until_settled(self._within, self._empty):
            for node in nodes:
                empty = [child in self._empty for child in node.children]
                if node.kind == "sequence":
                    matches_nothing = all(empty)
                else:
                    matches_nothing = any(empty) or (node.kind == "repeat" and node.least == 0)
                self._empty.update([node] * matches_nothing)
                for child in node.children:
                    self._within[node] |= self._within[child]
        self._first, self._after = self._neighbours(1)
        self._before = self._neighbours(-1)[1]

    def _spend(self, steps: int) -> None:
        checkpoint()
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooLong

    def _until_settled(
        self, sets: dict[Node, int], marked: Collection[Node] = ()
    ) -> Iterator[None]:
        """Yields until a round has changed neither."""
        before = None
        while before != (now := (dict(sets), len(marked))):
            before = now
            self._spend(self._size)
            yield

    def _neighbours(self, direction: int) -> tuple[dict[Node, int], dict[Node, int]]:
        """Each node's FIRST and FOLLOW sets; for the direction -1, those of the reversed text."""
        leaves = (node for node in self._nodes if node.kind in ("class", "token"))
        first = defaultdict(int, {node: self._within[node] for node in leaves})
        for _ in self._until_settled(first):
            for node in self._nodes:
                for child in node.children[::direction]:
                    first[node] |= first[child]
                    if node.kind == "sequence" and child not in self._empty:
                        break
        follow = defaultdict(int, {self._nodes[-1]: _EDGE})
        for _ in self._until_settled(follow):
            for node in reversed(self._nodes):
                repeats = node.kind == "repeat" and node.most != 1
                beyond = follow[node] | (first[node] if repeats else 0)
                for child in node.children[::-direction]:
                    follow[child] |= beyond
                    if node.kind == "sequence":
                        beyond = first[child] | (beyond if child in self._empty else 0)
        return first, follow

    def too_greedy(self, chosen: list[Node]) -> set[Node]:
        """Those of the lexemes that could run on past the end of a match."""
        self._spend(self._size)
        found = set()
        for node in (node for node in chosen if node.kind != "class"):
            self._spend(1 + len(chosen) // 8)
            # Two lexemes compete only if they can start at the same place.
            rivals = (
                other
                for other in chosen
                if self._first[other] & self._first[node]
                and self._before[other] & self._before[node]
                and self._after[other] & self._within[node]
            )
            if any(self._runs_past(node, other) for other in rivals):
                found.add(node)
        return found

    def _runs_past(self, node: Node, other: Node) -> bool:
        """Whether `node` can match on, after a match of `other`, with what may follow that."""
        if all(each.kind == "sequence" and each.lark for each in (node, other)):  # two literals
            shared = len(other.children)
            if len(node.children) <= shared or node.children[:shared] != other.children:
                return False
        pending: list[tuple[_State, _State]] = [(((node, 0),), ((other, 0),))]
        seen = set[tuple[_State, _State]]()
        while pending:
            own, theirs = pending.pop()
            moves, (ends, their_moves) = self._options(own)[1], self._options(theirs)
            begun = (own, theirs) in seen
            if begun and ends and any(taken & self._after[other] for taken, _ in moves):
                return True
            self._spend(1 + len(moves) * len(their_moves))
            pairs = {(a, b) for (x, a), (y, b) in product(moves, their_moves) if x & y} - seen
            seen |= pairs
            pending += pairs
        return False

    def _options(self, state: _State) -> tuple[bool, list[tuple[int, _State]]]:
        """Whether a match can end in `state`, and each set of characters with where it leads.

        A repeat's count is not kept, so this allows more than the grammar does.
        """
        if state not in self._moves:
            moves, pending, seen = [], [state], {state}
            while pending:
                current = pending.pop()
                self._spend(1 + len(current) // 8)
                if current and current[-1][0].kind == "class":
                    moves.append((self._within[current[-1][0]], current[:-1]))
                elif current:
                    further = set(_without_a_character(current)) - seen
                    seen |= further
                    pending += further
            self._moves[state] = () in seen, moves
        return self._moves[state]


def _without_a_character(state: _State) -> Iterator[_State]:
    """The states that the innermost node leads to by itself."""
    outer, (node, done) = state[:-1], state[-1]
    if node.kind == "choice":
        yield from ((*outer, (child, 0)) for child in node.children)
    elif node.kind == "sequence":
        more = done < len(node.children)
        yield (*outer, (node, done + 1), (node.children[done], 0)) if more else outer
    else:
        if done or node.least == 0:
            yield outer
        if not done or node.most != 1:
            yield (*outer, (node, 1), (node.children[0], 0))


def _character_sets(nodes: list[Node]) -> dict[Node, int]:
    """Of the classes and the tokens."""
    ends = {end for node in nodes for first, last in node.ranges for end in (first, last + 1)}
    if len(ends) * max(len(ends), len(nodes)) > _MOST_BITS:
        raise _TooLong
    bits = {start: 2 << n for n, start in enumerate(sorted({0, LAST_CHARACTER + 1, *ends}))}
    sets = {node: _EDGE for node in nodes if node.kind == "token"}
    for node in (node for node in nodes if node.kind == "class"):
        members = 0
        for first, last in node.ranges:
            members |= bits[last + 1] - bits[first]
        sets[node] = members ^ (bits[LAST_CHARACTER + 1] - bits[0] if node.negated else 0)
    return sets
