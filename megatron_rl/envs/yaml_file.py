"""Reading a user's YAML file, within limits that keep a mistake from taking minutes or gigabytes."""

from pathlib import Path

import yaml

from megatron_rl.errors import UserError

MAX_BYTES = 2**18
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""The most values in a file, with every alias written out."""


class _Loader(yaml.SafeLoader):
    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._open = 0
        self._sizes: dict[int, tuple[int, int]] = {}  # (values, depth) of each finished node

    def fetch_flow_collection_start(self, token_class: type[yaml.Token]) -> None:
        """The scanner runs ahead of the composer, and takes quadratic time over open brackets."""
        _require(self.flow_level < MAX_DEPTH, f"it nests deeper than {MAX_DEPTH} levels", self.get_mark())
        super().fetch_flow_collection_start(token_class)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._open += 1
        _require(self._open <= MAX_DEPTH, f"it nests deeper than {MAX_DEPTH} levels", mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._open -= 1
        if is_alias:
            _require(id(node) in self._sizes, "an alias refers to itself", mark)
            return node
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            seen = set()
            # YAML forbids a repeated key, but PyYAML would keep the last value without a word.
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                _require(key.value not in seen, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        sizes = [self._sizes[id(child)] for child in children]
        values, depth = 1 + sum(size[0] for size in sizes), 1 + max((size[1] for size in sizes), default=0)
        _require(values <= MAX_VALUES, f"it expands to more than {MAX_VALUES:,} values", mark)
        _require(depth <= MAX_DEPTH, f"it nests deeper than {MAX_DEPTH} levels", mark)
        self._sizes[id(node)] = values, depth
        return node


class _TextLoader(_Loader):
    """Leaves every scalar but null as it was typed, where YAML 1.1 would make 8 of 010 and false of no."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in _Loader.yaml_implicit_resolvers.items()
    }


def _require(holds: bool, problem: str, mark: yaml.Mark) -> None:
    if not holds:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def read_yaml(
    path: Path, kind: str = "environment", flag: str = "--langrl-env-config", as_text: bool = False
) -> object:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the {kind} file {path}: {error.strerror}; check {flag}") from None
    if len(text) > MAX_BYTES:
        raise UserError(f"{path} passes the limit of {MAX_BYTES // 1024} KiB; name the {kind} file, not the data")
    try:
        return yaml.load(text, _TextLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path} line {line} is not valid YAML ({error.problem}); correct it") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML ({error}); save it as plain UTF-8 YAML") from None
