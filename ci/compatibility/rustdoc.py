"""Reads rustdoc's JSON: the public paths of a crate's items, and its types as Rust source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = Any

# rustdoc names an item by the module that defines it, which may be private. In the standard
# library, the public path is that of the first module unless it starts with one of these.
NESTED_MODULES = ("sync::atomic", "os::fd")
PRELUDE = {"Box", "Clone", "Copy", "Default", "Eq", "Fn", "FnMut", "FnOnce", "From", "Into"}
PRELUDE |= {"IntoIterator", "Iterator", "Option", "PartialEq", "Send", "Sized", "String", "Sync"}
PRELUDE |= {"Unpin", "Vec"}


class Unnameable(Exception):
    """A type or trait is public in a private module, so no other crate can write its name."""


def kind_of(item: Json) -> tuple[str, Json]:
    """The variant and the content of one of rustdoc's enums."""
    ((kind, content),) = item.items() if isinstance(item, dict) else [(item, None)]
    return kind, content


class Crate:
    def __init__(self, document: Json) -> None:
        self.items: dict[int, Json] = {int(key): it for key, it in document["index"].items()}
        self.definitions = {
            int(key): "::".join(it["path"]) for key, it in document["paths"].items()
        }
        self.kinds = {int(key): it["kind"] for key, it in document["paths"].items()}
        root = self.items[document["root"]]
        self.exports = sorted(self.walk(root["name"], root))

    def walk(self, path: str, module: Json) -> Iterator[tuple[str, int]]:
        """Each public path below a module, with the id of the item that it leads to."""
        for member in module["inner"]["module"]["items"]:
            name, use = self.items[member]["name"], self.items[member]["inner"].get("use")
            if use and use["is_glob"]:
                yield from self.walk(path, self.items[use["id"]])
                continue
            if use:
                name, member = use["name"], use["id"]
            yield f"{path}::{name}", member
            if member in self.items and "module" in self.items[member]["inner"]:
                yield from self.walk(f"{path}::{name}", self.items[member])


def public_paths(crates: list[Crate]) -> dict[str, str]:
    """Maps the path of each item's definition to a public path in the crate that defines it."""
    return {
        crate.definitions[member]: path
        for crate in crates
        for path, member in reversed(crate.exports)
        if member in crate.items and member in crate.definitions
    }


@dataclass(frozen=True)
class Source:
    """Writes a crate's types and bounds as a program outside the crate would."""

    crate: Crate
    paths: Mapping[str, str]
    # What stands for `Self`, and for the elided lifetime `'_`.
    substitutions: Mapping[str, str] = field(default_factory=dict)

    def replacing(self, substitutions: Mapping[str, str]) -> "Source":
        return Source(self.crate, self.paths, {**self.substitutions, **substitutions})

    def name(self, member: int) -> str:
        definition = self.crate.definitions[member]
        crate, *modules, name = definition.split("::")
        if crate.startswith("genever_"):
            if definition not in self.paths:
                raise Unnameable(definition)
            return self.paths[definition]
        if crate not in ("std", "core", "alloc"):
            return definition.replace("serde_core::", "serde::")
        if name in PRELUDE:
            return name
        nested = "::".join(modules[:2])
        return f"std::{nested if nested in NESTED_MODULES else modules[0]}::{name}"

    def path(self, path: Json, *bindings: str) -> str:
        kind, given = kind_of(path["args"] or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            return self.name(path["id"]) + self.callable(given["inputs"], given["output"])
        arguments = [self.argument(it) for it in given["args"]]
        arguments += [
            f"{it['name']} = {self.type(it['binding']['equality']['type'])}"
            for it in given["constraints"]
        ]
        return self.name(path["id"]) + angled([*arguments, *bindings])

    def argument(self, argument: Json) -> str:
        kind, content = kind_of(argument)
        if kind == "lifetime":
            return self.lifetime(content)
        return str(content["expr"]) if kind == "const" else self.type(content)

    def lifetime(self, name: str) -> str:
        return self.substitutions.get(name, name)

    def callable(self, inputs: list[Json], output: Json, *rest: str) -> str:
        """The signature of a function pointer or an `Fn` trait, which elides its own lifetimes."""
        inner = self.replacing({"'_": "'_"})
        parameters = ", ".join([*map(inner.type, inputs), *rest])
        return f"({parameters})" + (f" -> {inner.type(output)}" if output else "")

    def type(self, given: Json) -> str:
        kind, it = kind_of(given)
        match kind:
            case "resolved_path":
                return self.path(it)
            case "primitive":
                return "!" if it == "never" else str(it)
            case "generic":
                return self.substitutions.get(it, str(it))
            case "tuple":
                return tuple_of([self.type(element) for element in it])
            case "slice":
                return f"[{self.type(it)}]"
            case "array":
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "raw_pointer":
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case "borrowed_ref":
                lifetime, target = self.lifetime(it["lifetime"] or "'_"), self.type(it["type"])
                words = ("" if lifetime == "'_" else f"{lifetime} ") + "mut " * it["is_mutable"]
                is_sum = kind_of(it["type"])[0] in ("dyn_trait", "impl_trait") and "+" in target
                return f"&{words}({target})" if is_sum else f"&{words}{target}"
            case "impl_trait":
                return f"impl {self.bounds(it)}"
            case "dyn_trait":
                traits = [self.path(each["trait"]) for each in it["traits"]]
                lifetimes = [self.lifetime(it["lifetime"])] if it["lifetime"] else []
                return f"dyn {' + '.join(traits + lifetimes)}"
            case "qualified_path":
                return f"{self.type(it['self_type'])}::{it['name']}"
            case "function_pointer":
                header, signature = it["header"], it["sig"]
                prefix = "unsafe " * header["is_unsafe"] + 'extern "C" ' * (header["abi"] != "Rust")
                inputs = [parameter for _, parameter in signature["inputs"]]
                rest = ["..."] * signature["is_c_variadic"]
                return f"{prefix}fn{self.callable(inputs, signature['output'], *rest)}"
        raise NotImplementedError(f"a type of the kind {kind}")

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def bound(self, bound: Json) -> str:
        kind, it = kind_of(bound)
        if kind == "outlives":
            return self.lifetime(it)
        if kind == "use":
            return f"use<{', '.join(self.lifetime(kind_of(each)[1]) for each in it)}>"
        lifetimes = [parameter["name"] for parameter in it["generic_params"]]
        binder = f"for{angled(lifetimes)} " if lifetimes else ""
        return binder + ("?" if it["modifier"] == "maybe" else "") + self.path(it["trait"])

    def generics(self, *all_generics: Json) -> tuple[list[str], str]:
        """The parameters' declarations, with lifetimes first, and the `where` clause."""
        declarations, predicates = [], []
        for generics in all_generics:
            for parameter in generics["params"]:
                name, (kind, it) = parameter["name"], kind_of(parameter["kind"])
                if kind == "const":
                    declarations.append(f"const {name}: {self.type(it['type'])}")
                elif not it.get("is_synthetic"):
                    bounds = " + ".join(it.get("outlives", [])) or self.bounds(it.get("bounds", []))
                    declarations.append(f"{name}: {bounds}" if bounds else name)
            for predicate in generics["where_predicates"]:
                it = predicate["bound_predicate"]
                predicates.append(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}")
        declarations.sort(key=lambda it: not it.startswith("'"))
        return declarations, f" where {', '.join(predicates)}" if predicates else ""


def angled(words: list[str]) -> str:
    return f"<{', '.join(words)}>" if words else ""


def tuple_of(words: list[str]) -> str:
    return f"({words[0]},)" if len(words) == 1 else f"({', '.join(words)})"
