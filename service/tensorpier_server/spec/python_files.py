"""Tells a Python model from other Python files, without running any of them."""

import ast
from pathlib import Path


def defines_a_model(path: Path) -> bool:
    """Whether it has Triton's class, or a class with `predict`. A script beside the models must never be imported."""
    try:
        classes = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ClassDef)]
    except (OSError, SyntaxError, ValueError):
        return False
    methods = [
        {node.name for node in each.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
        for each in classes
    ]
    return any(each.name == "TritonPythonModel" for each in classes) or any("predict" in each for each in methods)
