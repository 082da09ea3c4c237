"""An XML tree that tracks which parts were read, so that no SSIS setting is silently ignored."""

import re
from collections.abc import Iterator, Mapping
from xml.parsers import expat

from packtrain.model.base.source_location import SourceLocation
from packtrain_ssis.errors import UnsupportedError

MAX_DEPTH = 200
MAX_ELEMENTS = 1_000_000
MAX_ATTRIBUTES = 2_000_000
_BOOLEAN_VALUES = {"true": True, "-1": True, "1": True, "false": False, "0": False}


class Node:
    """An XML element. `tag` and the keys of `attributes` have no namespace.

    The accessors mark what they return as read, and `report_unread` reports the remainder. They
    raise `UnsupportedError` for a missing or invalid value.
    """

    __slots__ = (
        "_is_ignored",
        "_is_read",
        "_unread",
        "attributes",
        "location",
        "nodes",
        "tag",
        "text",
    )

    def __init__(
        self, tag: str, attributes: dict[str, str], location: SourceLocation, text: str = ""
    ) -> None:
        self.tag = tag
        self.attributes = attributes
        self.location = location
        self.text = text
        self.nodes: list[Node] = []
        """The child elements. Direct access to these or to `attributes` marks nothing as read."""
        self._unread = set(attributes)
        self._is_read = False
        self._is_ignored = False

    def get(self, name: str, default: str = "") -> str:
        """Return the attribute `name`, or `default` if it is absent."""
        self._unread.discard(name)
        return self.attributes.get(name, default)

    def require(self, name: str) -> str:
        """Return the attribute `name`, which must not be empty."""
        value = self.get(name)
        if not value:
            raise self.create_error(f"<{self.tag}> has no {name}")
        return value

    def get_flag(self, name: str, default: bool = False) -> bool:
        """Return the attribute `name` as a Boolean, or `default` if it is empty."""
        return self.get_choice(name, _BOOLEAN_VALUES, default)

    def get_integer(self, name: str, default: int = 0) -> int:
        """Return the attribute `name` as an integer, or `default` if it is empty."""
        return self.parse_integer(name, self.get(name)) if self.get(name) else default

    def get_choice[T](self, name: str, choices: Mapping[str, T], default: T) -> T:
        """Return the entry of `choices` for the attribute `name`, or `default` if it is empty."""
        return self.parse_choice(name, self.get(name), choices) if self.get(name) else default

    def parse_flag(self, name: str, text: str) -> bool:
        """Parse `text`, the value of the property `name`, as a Boolean."""
        return self.parse_choice(name, text, _BOOLEAN_VALUES)

    def parse_integer(self, name: str, text: str) -> int:
        """Parse `text`, the value of the property `name`, as an integer."""
        if not re.fullmatch(r"\s*-?[0-9]{1,20}\s*", text):
            raise self.create_error(f"{name} is '{text[:80]}', which is not a whole number")
        return int(text)

    def parse_choice[T](self, name: str, text: str, choices: Mapping[str, T]) -> T:
        """Look up `text`, the value of the property `name`, in `choices`, ignoring case."""
        for key, value in choices.items():
            if key.casefold() == text.strip().casefold():
                return value
        raise UnsupportedError(f"unsupported value of {name}", f"'{text[:80]}'", self.location)

    def get_children(self, *tags: str) -> list[Node]:
        """Return the descendants at the path `tags`."""
        matches = [self]
        for tag in tags:
            matches = [
                child.mark_read() for node in matches for child in node.nodes if child.tag == tag
            ]
        return matches

    def find_child(self, *tags: str) -> Node | None:
        """Return the only descendant at the path `tags`, or None."""
        matches = self.get_children(*tags)
        if len(matches) > 1:
            raise matches[1].create_error(f"<{self.tag}> has more than one <{tags[-1]}>")
        return matches[0] if matches else None

    def require_child(self, *tags: str) -> Node:
        """Return the only descendant at the path `tags`, which must exist."""
        child = self.find_child(*tags)
        if child is None:
            raise self.create_error(f"<{self.tag}> has no <{tags[-1]}>")
        return child

    def find_named(self, tag: str, name: str) -> Node | None:
        """Return the child with `tag` whose `Name` or `name` attribute is `name`, or None."""
        for node in self.nodes:
            if node.tag == tag and name in (
                node.attributes.get("Name"),
                node.attributes.get("name"),
            ):
                node.ignore("Name", "name")
                return node.mark_read()
        return None

    def has_named(self, tag: str, name: str) -> bool:
        """Return whether a child has `tag` and `name`, without marking it as read."""
        return any(node.tag == tag and node.attributes.get("Name") == name for node in self.nodes)

    def remove_named(self, tag: str, name: str) -> None:
        """Remove the children that have `tag` and `name`."""
        self.nodes = [
            node for node in self.nodes if (node.tag, node.attributes.get("Name")) != (tag, name)
        ]

    def set_named(self, tag: str, name: str, text: str) -> None:
        """Add a child with `tag`, `name` and `text`, replacing any with that tag and name."""
        self.remove_named(tag, name)
        self.nodes.append(Node(tag, {"Name": name}, self.location, text))

    def copy(self) -> Node:
        """Return a deep copy in which nothing is marked as read."""
        node = Node(self.tag, self.attributes, self.location, self.text)
        node.nodes = [child.copy() for child in self.nodes]
        return node

    def mark_read(self) -> Node:
        """Mark this element as read, but not its attributes or children. Return it."""
        self._is_read = True
        return self

    def ignore(self, *names: str) -> None:
        """Ignore the attributes and child tags in `names`, which cannot affect a result."""
        self._unread.difference_update(names)
        for node in self.nodes:
            if node.tag in names:
                node.ignore_all()

    def ignore_properties(self, *names: str) -> None:
        """Ignore property expressions and overrides for `names`, which cannot affect a result."""
        for node in self.nodes:
            if node.tag.startswith("Property") and node.attributes.get("Name") in names:
                node.ignore_all()

    def ignore_all(self) -> None:
        """Ignore this element with all its attributes and descendants."""
        self._is_read = True
        self._is_ignored = True

    def create_error(self, message: str) -> UnsupportedError:
        """Return an error with `message` for an invalid package, located at this element."""
        return UnsupportedError("fault in the package", message, self.location)

    def walk(self) -> Iterator[Node]:
        """Yield this element and its descendants in document order, without marking them."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += node.nodes[::-1]

    def report_unread(self) -> Iterator[UnsupportedError]:
        """Yield an error for each part that was neither read nor ignored, once only."""
        if self._is_ignored:
            return
        self.ignore_all()
        for name in sorted(self._unread):
            # The value is omitted because it could be a secret.
            yield UnsupportedError(f"unknown attribute {self.tag}.{name}", "", self.location)
        for node in self.nodes:
            if node._is_read:
                yield from node.report_unread()
            else:
                yield UnsupportedError(node._describe_unread(), "", node.location)

    def _describe_unread(self) -> str:
        name = self.attributes.get("Name") or self.attributes.get("name")
        if self.tag == "PropertyExpression":
            return f"unsupported expression on {name}"
        if self.tag.casefold() in ("property", "propertyvalue"):
            return f"unsupported property {name}"
        return f"unknown element {self.tag}"


def unescape(text: str) -> str:
    """Decode the escapes in `text`, such as `_x000D__x000A_` for CRLF."""
    return re.sub(r"_x([0-9A-Fa-f]{4})_", lambda match: chr(int(match[1], 16)), text)


def parse(content: bytes, file: str) -> Node:
    """Parse `content` and return its root element. `file` is used in locations."""
    # Checked first, because expat reads all of an element's attributes before it reports any.
    if content.count(b"=") > MAX_ATTRIBUTES:
        limit = f"the limit is {MAX_ATTRIBUTES:,} attributes, and every '=' counts as one"
        raise UnsupportedError("XML too large", limit, SourceLocation(file, 1))
    builder = _TreeBuilder(file)
    try:
        builder.parser.Parse(content, True)
    except expat.ExpatError as error:
        location = SourceLocation(file, error.lineno)
        raise UnsupportedError("broken XML", expat.ErrorString(error.code), location) from None
    except (ValueError, LookupError) as error:  # The declared encoding is invalid.
        raise UnsupportedError("broken XML", str(error), SourceLocation(file, 1)) from None
    # Detach the root, because a reference cycle with its parser keeps the builder alive.
    return builder.open_nodes[0].nodes.pop().mark_read()


class _TreeBuilder:
    """Builds `Node` objects from expat's callbacks, and enforces the size limits."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._element_count = 0
        self._texts: list[list[str]] = [[]]
        self.open_nodes = [Node("", {}, SourceLocation(file, 1))]
        self.parser = expat.ParserCreate(namespace_separator=" ")
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.CharacterDataHandler = lambda text: self._texts[-1].append(text)
        self.parser.StartDoctypeDeclHandler = self._reject_doctype

    @property
    def _location(self) -> SourceLocation:
        return SourceLocation(self._file, self.parser.CurrentLineNumber)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._element_count += 1
        if len(self.open_nodes) > MAX_DEPTH or self._element_count > MAX_ELEMENTS:
            limits = f"the limits are {MAX_ELEMENTS:,} elements, {MAX_DEPTH} deep"
            raise UnsupportedError("XML too large", limits, self._location)
        names = {name.rpartition(" ")[2]: value for name, value in attributes.items()}
        names.pop("space", None)  # xml:space has no effect: text is always preserved.
        node = Node(tag.rpartition(" ")[2], names, self._location)
        self.open_nodes[-1].nodes.append(node)
        self.open_nodes.append(node)
        self._texts.append([])

    def _end(self, tag: str) -> None:
        self.open_nodes.pop().text = "".join(self._texts.pop())

    def _reject_doctype(self, *declaration: object) -> None:
        """Reject a DOCTYPE, which rules out entity expansion and external entities."""
        raise UnsupportedError("XML with a DOCTYPE", "SSIS files have no DOCTYPE", self._location)
