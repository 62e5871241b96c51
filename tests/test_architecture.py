"""The rules of docs/architecture.md that import-linter cannot check, the docs' links, and the built wheel."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import replaystore

PACKAGE = Path(replaystore.__file__).parent
BELOW_THE_INTERFACE = {"dataset", "transfer", "views", "storage"}


def modules():
    return [(path.relative_to(PACKAGE), ast.parse(path.read_text())) for path in PACKAGE.rglob("*.py")]


def test_code_above_dataset_uses_the_named_interfaces():
    reaching = [
        f"{path}:{node.lineno}"
        for path, tree in modules()
        if path.parts[0] not in BELOW_THE_INTERFACE
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in ("snapshot", "_view", "_store")
        and not (isinstance(node.value, ast.Name) and node.value.id == "self")
    ]
    assert reaching == []


def test_only_the_system_package_asks_which_platform_this_is():
    asking = {
        path.parent.as_posix()
        for path, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.platform", "os.name", "os.register_at_fork")
    }
    assert asking == {"storage/system"}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_in_the_docs_leads_to_a_file_and_its_heading():
    root = Path(__file__).parents[1]
    pages = [root / "README.md", root / "datasets/README.md", *root.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links
    assert broken == []


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PACKAGE.parent, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert packed == {path.relative_to(PACKAGE.parent).as_posix() for path in files}
