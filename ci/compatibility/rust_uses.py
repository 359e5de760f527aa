"""Writes lines of Rust that use each public item of a crate in every way that a program could.

Results pass through a tuple, as in `let it = (f(),); it`, because a tuple's elements do not coerce.
"""

from collections import defaultdict
from collections.abc import Mapping

from ci.compatibility.rustdoc import Crate, Json, Source, Unnameable, angled, kind_of, tuple_of

NO_GENERICS: Json = {"params": [], "where_predicates": []}
# Stable Rust cannot name these traits, or their crate hides them.
UNSTABLE = {"Freeze", "UnsafeUnpin", "StructuralPartialEq", "TrivialClone"}
HIDDEN = {"HasField", "HasTag", "ProjectField"}
AUTO_TRAITS = ["Send", "Sync", "Unpin", "std::panic::UnwindSafe", "std::panic::RefUnwindSafe"]


def parameter_names(generics: Json) -> list[str]:
    named = (it for it in generics["params"] if not kind_of(it["kind"])[1].get("is_synthetic"))
    return [it["name"] for it in named]


def conditions(implementation: Json, of_type: Json) -> Json:
    """The generics under which an implementation applies."""
    generics = implementation["generics"]
    if implementation["is_synthetic"]:
        # rustdoc leaves the type's own bounds out of an auto trait's implementation.
        predicates = of_type["where_predicates"] + generics["where_predicates"]
        return {"params": of_type["params"], "where_predicates": predicates}
    # Some derived traits have conditions though the type has no parameters, and those always hold.
    return generics if generics["params"] else NO_GENERICS


def scoped(code: str) -> str:
    return f"const _: () = {{ {code} }};"


class Uses:
    def __init__(self, crate: Crate, paths: Mapping[str, str]) -> None:
        self.items = crate.items
        self.source = Source(crate, paths)
        self.certain: list[str] = []
        # rustdoc does not give the auto traits of an `impl Trait`, so the compiler must try these.
        self.possible: list[str] = []
        for path, member in crate.exports:
            self.certain.append(f"use {path} as _;")
            if member in crate.items:
                self.item(path, crate.items[member])
            else:
                self.reexport(path, self.source.name(member), crate.kinds[member])

    def function(self, generics: Json, parameters: str, output: str, body: str) -> None:
        declarations, where = self.source.generics(generics)
        head = f"fn f{angled(declarations)}({parameters}) -> {output}{where}"
        self.certain.append(scoped(f"{head} {{ {body} }}"))

    def reexport(self, path: str, original: str, kind: str) -> None:
        """Another crate's item must stay the same item, or at least keep its type."""
        if kind in ("struct", "enum"):
            self.function(NO_GENERICS, f"it: {path}", f"({original},)", "let it = (it,); it")
        else:
            self.function(NO_GENERICS, "", "()", f"[{path}, {original}];")

    def item(self, path: str, item: Json) -> None:
        kind, it = kind_of(item["inner"])
        match kind:
            case "module":
                pass
            case "constant":
                self.constant(self.source, path, it["type"])
            case "static":
                output = f"(&'static {self.source.type(it['type'])},)"
                self.function(NO_GENERICS, "", output, f"let it = (&{path},); it")
            case "function":
                self.call(self.source, path, it, NO_GENERICS)
            case "type_alias":
                own = path + angled(parameter_names(it["generics"]))
                output = f"({self.source.type(it['type'])},)"
                self.function(it["generics"], f"it: {own}", output, "let it = (it,); it")
                self.defaults(path, it["generics"])
            case "struct" | "enum":
                own = path + angled(parameter_names(it["generics"]))
                is_open = "non_exhaustive" in str(item["attrs"])
                (self.struct if kind == "struct" else self.enum)(path, own, it, is_open)
                self.defaults(path, it["generics"])
                self.implementations(it["impls"], it["generics"])
            case "trait":
                self.trait(path, item["id"], it)
            case _:
                raise NotImplementedError(f"{path} is a {kind}")

    def constant(self, source: Source, path: str, its_type: Json) -> None:
        self.certain.append(f"const _: ({source.type(its_type)},) = {{ let it = ({path},); it }};")

    def defaults(self, path: str, generics: Json) -> None:
        defaults = {it["name"]: kind_of(it["kind"])[1].get("default") for it in generics["params"]}
        if any(defaults.values()):
            required = [it for it in generics["params"] if not defaults[it["name"]]]
            short = path + angled([it["name"] for it in required])
            full = angled([self.source.type(it) if it else name for name, it in defaults.items()])
            generics = {**NO_GENERICS, "params": required}
            self.function(generics, f"it: {short}", f"{path}{full}", "it")

    def call(self, source: Source, path: str, function: Json, outer: Json) -> None:
        inputs, header = function["sig"]["inputs"], function["header"]
        declarations, where = source.generics(outer, function["generics"])
        types = [source.type(it) for _, it in inputs]
        # A method's result borrows from `self`, which a free function has to spell out.
        receiver = inputs[0][1].get("borrowed_ref") if inputs and inputs[0][0] == "self" else None
        if receiver:
            if not receiver["lifetime"]:
                declarations.insert(0, "'s")
            source = source.replacing({"'_": receiver["lifetime"] or "'s"})
            types[0] = source.type(inputs[0][1])
        output = source.type(function["sig"]["output"] or {"tuple": []})

        explicit = [name for name in parameter_names(function["generics"]) if name[0] != "'"]
        names = [f"a{index}" for index in range(len(inputs))]
        call = f"{path}{'::' * bool(explicit)}{angled(explicit)}({', '.join(names)})"
        call = f"unsafe {{ {call} }}" if header["is_unsafe"] else call
        parameters = ", ".join(f"{name}: {it}" for name, it in zip(names, types, strict=True))

        def returning(output: str) -> str:
            head = f"{'const ' * header['is_const']}fn f{angled(declarations)}({parameters})"
            return scoped(f"{head} -> ({output},){where} {{ let it = ({call},); it }}")

        self.certain.append(returning(output))
        if "impl " in output:
            self.possible += [
                returning(output.replace("impl ", f"impl {it} + ")) for it in AUTO_TRAITS
            ]

    def fields(self, own: str, shape: Json) -> tuple[dict[str, str], bool]:
        """The types of the public fields by their names, and whether there are no others."""
        kind, it = kind_of(shape)
        members = it if kind == "tuple" else it["fields"] if it else []
        source = self.source.replacing({"Self": own})
        public = [self.items[member] for member in members if member is not None]
        types = {each["name"]: source.type(each["inner"]["struct_field"]) for each in public}
        has_private = None in members or (isinstance(it, dict) and it["has_stripped_fields"])
        return types, not has_private

    @staticmethod
    def literal(path: str, shape: Json, names: list[str]) -> str:
        """An expression or a pattern with the fields in the variables `a0`, `a1` and so on."""
        kind, content = kind_of(shape)
        if content is None:
            return path
        if kind == "tuple":
            return f"{path}({', '.join(f'a{index}' for index in range(len(names)))})"
        return f"{path} {{ {', '.join(f'{name}: a{index}' for index, name in enumerate(names))} }}"

    def struct(self, path: str, own: str, struct: Json, is_open: bool) -> None:
        fields, is_whole = self.fields(own, struct["kind"])
        if fields:
            output = tuple_of([f"*const {it}" for it in fields.values()])
            pointers = tuple_of([f"&raw const it.{name}" for name in fields])
            self.function(struct["generics"], f"it: &{own}", output, f"let it = {pointers}; it")
        if is_whole and not is_open:
            parameters = ", ".join(f"a{index}: {it}" for index, it in enumerate(fields.values()))
            literal = self.literal(path, struct["kind"], list(fields))
            self.function(struct["generics"], parameters, own, literal)

    def enum(self, path: str, own: str, enum: Json, is_open: bool) -> None:
        variants = [(self.items[it]["name"], self.items[it]["inner"]) for it in enum["variants"]]
        arms = []
        for name, inner in variants:
            shape = inner["variant"]["kind"]
            fields, _ = self.fields(own, shape)
            literal = self.literal(f"{path}::{name}", shape, list(fields))
            variables = tuple_of([f"a{index}" for index in range(len(fields))])
            typed = (
                f"let it = {variables}; let {variables}: {tuple_of(list(fields.values()))} = it;"
            )
            arms.append(f"{literal} => {{ {typed} {literal} }}" if fields else f"{literal} => it")
        arms += ["_ => it"] * is_open
        self.function(enum["generics"], f"it: {own}", own, f"match it {{ {', '.join(arms)} }}")

        # A program can cast an enum without fields to a number.
        if not is_open and all(inner["variant"]["kind"] == "plain" for _, inner in variants):
            value = -1
            for name, inner in variants:
                given = inner["variant"]["discriminant"]
                value = int(given["value"]) if given else value + 1
                self.certain.append(f"const _: () = assert!({path}::{name} as i64 == {value});")

    def implementations(self, members: list[int], of_type: Json) -> None:
        # The traits that a type has under the same conditions share a line.
        traits: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for it in (self.items[member]["inner"]["impl"] for member in members):
            if it["blanket_impl"] or it["is_negative"]:
                continue
            try:
                own = self.source.type(it["for"])
                source = self.source.replacing({"Self": own})
                bound = self.implemented(source, it) if it["trait"] else None
                declarations, where = source.generics(conditions(it, of_type))
            except Unnameable:
                continue
            if bound:
                traits[angled(declarations), own, where].append(bound)
            elif not it["trait"]:
                self.members(source, f"<{own}>", it["items"], it["generics"])
        for (generics, own, where), bounds in traits.items():
            head = f"fn f{generics}(it: {own}) -> impl {' + '.join(sorted(bounds))}{where}"
            self.certain.append(scoped(f"{head} {{ it }}"))

    def implemented(self, source: Source, implementation: Json) -> str | None:
        """An implemented trait as a bound, with its associated types."""
        name = source.name(implementation["trait"]["id"])
        if name.split("::")[-1] in {"Drop", *UNSTABLE, *HIDDEN}:
            return None
        members = [] if name.startswith("zerocopy") else implementation["items"]
        bindings = [
            f"{it['name']} = {source.type(it['inner']['assoc_type']['type'])}"
            for it in (self.items[member] for member in members)
            if "assoc_type" in it["inner"]
        ]
        return source.path(implementation["trait"], *bindings)

    def members(self, source: Source, owner: str, members: list[int], generics: Json) -> None:
        for member in (self.items[it] for it in members):
            kind, it = kind_of(member["inner"])
            if kind == "function":
                self.call(source, f"{owner}::{member['name']}", it, generics)
            elif kind == "assoc_const" and not generics["params"]:
                self.constant(source, f"{owner}::{member['name']}", it["type"])
            else:
                raise NotImplementedError(f"{owner}::{member['name']} is a generic {kind}")

    def trait(self, path: str, member: int, trait: Json) -> None:
        if trait["generics"]["params"]:
            raise NotImplementedError(f"{path} is a generic trait")
        supertraits = []
        for bound in trait["bounds"]:
            try:
                supertraits.append(self.source.bound(bound))
            except Unnameable:
                supertraits.append("")
        bounds = " + ".join(["Sized", *filter(None, supertraits)])
        self.certain.append(scoped(f"fn f(it: impl {path}) -> impl {bounds} {{ it }}"))
        if trait["is_dyn_compatible"]:
            self.certain.append(scoped(f"fn f(it: &dyn {path}) {{}}"))
        itself = {"trait": {"id": member, "args": None}, "generic_params": [], "modifier": "none"}
        parameter = {"name": "This", "kind": {"type": {"bounds": [{"trait_bound": itself}]}}}
        generics = {**NO_GENERICS, "params": [parameter]}
        source = self.source.replacing({"Self": "This"})
        self.members(source, f"<This as {path}>", trait["items"], generics)
        self.implementations(trait["implementations"], NO_GENERICS)

        # A supertrait that cannot be named seals the trait. Any other is implemented twice: with
        # only the required methods, and with all of them.
        if all(supertraits):
            methods = [self.items[it] for it in trait["items"]]
            required = [it for it in methods if not it["inner"]["function"]["has_body"]]
            for chosen in required, methods:
                head = f"{'unsafe ' * trait['is_unsafe']}impl<T: {bounds}> {path} for It<T>"
                body = " ".join(self.method(it["name"], it["inner"]["function"]) for it in chosen)
                self.certain.append(scoped(f"struct It<T>(T); {head} {{ {body} }}"))

    def method(self, name: str, function: Json) -> str:
        declarations, where = self.source.generics(function["generics"])
        parameters = ", ".join(
            f"{'self' if parameter == 'self' else '_'}: {self.source.type(it)}"
            for parameter, it in function["sig"]["inputs"]
        )
        output = self.source.type(function["sig"]["output"] or {"tuple": []})
        head = f"{'unsafe ' * function['header']['is_unsafe']}fn {name}{angled(declarations)}"
        return f"{head}({parameters}) -> {output}{where} {{ loop {{}} }}"
