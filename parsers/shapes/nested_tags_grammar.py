"""The grammar of values that are written as nested elements.

The rule for a value ends with the prefix and the `<` of its end tag as one lazy lexeme,
because a string's lexeme is lazy too and would otherwise take precedence over the start tag of a
first child.
"""

from ferrule.parsers.schema import GrammarBuilder, UnorderedListItem, get_json_types, literal
from ferrule.parsers.schema.additional_properties import get_additional_properties
from ferrule.parsers.schema.alternatives import SchemaAlternative, list_schema_alternatives
from ferrule.parsers.schema.lark import build_repetition
from ferrule.parsers.schema.reader import SchemaNode

ITEM = "item"
FREE_KEY = r"[^<>\/\n][^<>\n]{0,63}"

# Only the JSON rules enforce these keywords, so under `strict` such a value must be JSON.
_JSON_ONLY = (
    *("const", "enum", "prefixItems", "uniqueItems"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
)
# Elements have no optional whitespace, so llguidance would expand every required constant item.
_MAX_REQUIRED_ITEMS = 64


class ElementRuleBuilder:
    """Builds the element rules for one tool."""

    def __init__(self, rules: GrammarBuilder, tag_prefix: str) -> None:
        self._rules = rules
        self._tag_start = f"{tag_prefix}<"
        self._prefix_rule = rules.add_lazy_rule(literal(self._tag_start))
        # The alternative is stored with its rule so that the object ids in its key are not reused.
        self._containers: dict[object, tuple[SchemaAlternative, str]] = {}

    def build_element_rule(self, key: str, schema: object, strict: bool) -> str:
        """Return the expression for an element, starting at the key in its start tag."""
        return f'{key} ">" {self._build_value_rule(schema, strict)} "/" {key} ">"'

    def _build_value_rule(self, schema: object, strict: bool) -> str:
        rules, types = self._rules, get_json_types(schema)
        options = []
        if "string" in types or not types:
            options.append(
                rules.build_unquoted_string_rule(schema, strict=strict, until=self._tag_start)
            )
        if other_types := sorted(types - {"string"}):
            value = rules.add_json_rule({"allOf": [schema, {"type": other_types}]}, strict=strict)
            options.append(f"{value} {self._prefix_rule}")
        for alternative in list_schema_alternatives(
            [schema] if isinstance(schema, SchemaNode | bool) else []
        ):
            if strict and any(map(alternative.get_values, _JSON_ONLY)):
                continue
            if alternative.get_count_range("Items")[0] > _MAX_REQUIRED_ITEMS:
                continue
            for json_type in sorted(alternative.types & {"array", "object"}):
                container = self._build_container_rule(alternative, json_type, strict)
                options.append(f"{container} {self._prefix_rule}")
        return rules.add(" | ".join(options))

    def _build_container_rule(
        self, alternative: SchemaAlternative, json_type: str, strict: bool
    ) -> str:
        key = (alternative.key, json_type)
        if key not in self._containers:
            name = self._rules.reserve_name()
            self._containers[key] = (alternative, name)
            build_children = (
                self._build_items_rule if json_type == "array" else self._build_members_rule
            )
            self._rules.define_rule(name, build_children(alternative, strict))
        return self._containers[key][1]

    def _build_child_rule(self, key: str, schema: SchemaNode, strict: bool) -> str:
        return self._rules.add(
            f"{self._prefix_rule} {self.build_element_rule(key, schema, strict)}"
        )

    def _build_items_rule(self, alternative: SchemaAlternative, strict: bool) -> str:
        prefix_length = max(map(len, alternative.get_values("prefixItems")), default=0)
        item = SchemaNode(
            anyOf=[
                SchemaNode(allOf=alternative.get_item_schemas(index))
                for index in range(prefix_length + 1)
            ]
        )
        min_count, max_count = alternative.get_count_range("Items")
        if not get_json_types(item) or (max_count is not None and max_count < min_count):
            return '""'
        return build_repetition(
            self._build_child_rule(literal(ITEM), item, strict), min_count, max_count
        )

    def _build_members_rule(self, alternative: SchemaAlternative, strict: bool) -> str:
        schemas = {
            name: SchemaNode(allOf=alternative.get_property_schemas(name))
            for name in alternative.property_names
        }
        members = [
            UnorderedListItem(
                self._build_child_rule(literal(name), schema, strict), name in alternative.required
            )
            for name, schema in schemas.items()
            if name in alternative.required or get_json_types(schema)
        ]
        additional = get_additional_properties(alternative, lambda keyword: None)
        if additional and get_json_types(schema := SchemaNode(allOf=additional.values)):
            exclusion = f" & ~({' | '.join(map(literal, schemas))})" if schemas else ""
            additional_member = self._build_child_rule(
                self._rules.add_terminal(f"/{FREE_KEY}/{exclusion}"), schema, strict
            )
            members = [
                UnorderedListItem(f"{rule} {additional_member}*", required)
                for rule, required in members
            ]
            return f"{additional_member}* {self._rules.add_unordered_rule(members, '')}"
        return self._rules.add_unordered_rule(members, "")
