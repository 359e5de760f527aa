"""Finds declarations in Rust sources, private ones included.

It relies on rustfmt's layout: an item of a module starts in the first column, and so does its
closing brace.
"""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VISIBILITY = r"(?:pub(?:\(\w+\))? )?"


class RustSource:
    """The text of a file, or of all files in a folder, without comments."""

    def __init__(self, place: str) -> None:
        self.place = place
        path = ROOT / place
        files = sorted(path.rglob("*.rs")) if path.is_dir() else [path]
        text = "\n".join(file.read_text("utf-8") for file in files)
        self.text = re.sub(r"(?m)^ *//.*\n", "", text)

    def all(self, pattern: str) -> list[re.Match[str]]:
        return list(re.finditer(pattern, self.text, re.MULTILINE | re.DOTALL))

    def one(self, what: str, pattern: str) -> re.Match[str]:
        found = self.all(pattern)
        if len(found) != 1:
            raise SystemExit(
                f"{self.place} declares {what} {len(found)} times, and ci/layouts expects it once"
            )
        return found[0]

    def c_structures(self) -> dict[str, tuple[str, list[str]]]:
        """The declaration and the fields' names of each `repr(C)` structure."""
        pattern = rf"^(#\[repr\(C[^\n]*)\n(?:#[^\n]*\n)*{VISIBILITY}(struct (\w+) \{{\n(.*?)^\}})"
        return {
            it[3]: (f"{it[1]} pub {it[2]}", re.findall(rf"(?m)^    {VISIBILITY}(\w+):", it[4]))
            for it in self.all(pattern)
        }

    def enum(self, name: str) -> tuple[str, list[str]]:
        """The declaration and the variants' names of an enum without fields."""
        pattern = (
            rf"^(#\[repr[^\n]*\n)?(?:#\[(?!repr)[^\n]*\n)*{VISIBILITY}enum {name} \{{\n(.*?)^\}}"
        )
        representation, body = self.one(f"enum {name}", pattern).groups("")
        body = re.sub(r"(?m)^ *#.*\n", "", body)
        return f"{representation}enum {name} {{ {body} }}", re.findall(r"(?m)^    (\w+)", body)

    def constant(self, name: str) -> str:
        """The declaration of a constant."""
        return self.one(f"const {name}", rf"^{VISIBILITY}(const {name}:.*?;)$")[1]
