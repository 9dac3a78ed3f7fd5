"""Which prompt prefixes have their keys and values in a fixed pool of token slots."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from anyjev_deployments.prompts.chat import Tokens


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens that follows its parent's."""

    parent: "Node | None"
    tokens: Tokens
    slots: list[int]
    start: int
    children: "dict[Tokens, Node]" = field(default_factory=dict)

    def lineage(self) -> "list[Node]":
        """This node and all before it, nearest first, without the tree's empty root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes


class PrefixTree:
    """A tree of token runs that evicts the least recently used when the pool is full."""

    def __init__(self, capacity: int) -> None:
        self._root = Node(None, (), [], 0)
        # Freed slots are taken again first, so memory that is never needed is never touched.
        self._free = list(reversed(range(capacity)))
        # Oldest first. A node always stands before its parent, so the oldest is always a leaf.
        self._by_age: OrderedDict[Node, None] = OrderedDict()

    def match(self, runs: Sequence[Tokens]) -> tuple[Node, int]:
        """The deepest node along `runs`, and how many of them it covers."""
        node, covered = self._root, 0
        while covered < len(runs) and runs[covered] in node.children:
            node, covered = node.children[runs[covered]], covered + 1
        return node, covered

    def extend(self, parent: Node, tokens: Tokens, in_use: set[Node]) -> Node | None:
        """Add a child and mark its lineage `in_use`. None if room could only be made from nodes in use."""
        self.use(parent, in_use)
        while len(self._free) < len(tokens):
            oldest = next(iter(self._by_age))
            if oldest in in_use:
                return None
            self.remove(oldest)
        slots = [self._free.pop() for _ in tokens]
        node = parent.children[tokens] = Node(parent, tokens, slots, parent.start + len(parent.tokens))
        self.use(node, in_use)
        return node

    def use(self, node: Node, in_use: set[Node]) -> None:
        for member in node.lineage():
            self._by_age[member] = None
            self._by_age.move_to_end(member)
            in_use.add(member)

    def remove(self, node: Node) -> None:
        """Forget a node and everything after it."""
        if node.parent is None or node not in self._by_age:
            return
        for child in list(node.children.values()):
            self.remove(child)
        del node.parent.children[node.tokens], self._by_age[node]
        self._free.extend(reversed(node.slots))

    def clear(self) -> None:
        for child in list(self._root.children.values()):
            self.remove(child)
