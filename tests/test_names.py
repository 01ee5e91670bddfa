import ast
from collections import defaultdict
from pathlib import Path

import ttft


def test_no_two_classes_share_a_name():
    root = Path(ttft.__file__).parent
    homes = defaultdict(list)
    for path in root.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(root)))
    clashes = {name: paths for name, paths in homes.items() if len(paths) > 1}
    assert not clashes, f"Two different things share a name: {clashes}"
