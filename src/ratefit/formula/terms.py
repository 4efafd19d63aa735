"""A formula's parts, with its right-hand side expanded into terms by R's rules."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ratefit.errors import RatefitError
from ratefit.formula.arithmetic import evaluate_integer
from ratefit.formula.smooth_terms import assign_smooth_names, expand_smooths
from ratefit.formula.syntax import Node, parse_expression
from ratefit.formula.variables import Variable, parse_variable, require_columns
from ratefit.latent import DEFAULT_KIND, LATENT_TERMS, SLOPES_KIND

MAX_TERMS = 5_000
_MAX_STEPS = 2_000_000  # bounds the expansion time of a short formula with many terms
_MAX_GROUPINGS = 20


@dataclass(frozen=True)
class Grouping:
    """A column, or the combinations of several, whose levels each have an effect."""

    columns: tuple[str, ...]
    distinct: bool = field(default=False, compare=False)  # written with factor(), so case matters
    kind: str = DEFAULT_KIND  # of the latent term, if the effects are random
    text: str = field(default="", compare=False)  # of the latent term, in a normal form
    slopes: tuple[tuple[int, ...], ...] = ()  # terms with random coefficients, as indexes of variables
    has_intercept: bool = True
    is_correlated: bool = True
    is_within_groups: bool = False  # written kind(x | g), so the last column is x
    part: str = ""  # the name of the part to whose predictor the effects add, unless that is the count part
    predictor: int = 0  # the index of that predictor

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def key(self) -> str:
        """The name of the term, which no other term of a formula has."""
        return self.qualify_name(self.text if LATENT_TERMS[self.kind].is_named_by_text else self.name)

    def qualify_name(self, name: str) -> str:
        return f"{self.part}({name})" if self.part else name

    def renumber_variables(self, indexes: Mapping[int, int] | Sequence[int]) -> Grouping:
        return replace(self, slopes=tuple(tuple(indexes[i] for i in term) for term in self.slopes))


@dataclass(frozen=True)
class PartFormula:
    """The right side of a predictor beside the count part, such as the logit of a structural zero."""

    name: str  # a key of `families.PARTS`
    text: str
    terms: tuple[tuple[int, ...], ...]  # indexes into the `variables` of the whole formula
    intercept: bool
    offsets: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Formula:
    text: str
    response: Node
    variables: tuple[Variable, ...]
    terms: tuple[tuple[int, ...], ...]  # indexes into `variables`
    intercept: bool
    offsets: tuple[Node, ...] = ()
    absorbed: tuple[Grouping, ...] = ()
    random: tuple[Grouping, ...] = ()
    parts: tuple[PartFormula, ...] = ()  # they share `variables` and `random`; the rest is the count part's

    @property
    def groupings(self) -> tuple[Grouping, ...]:
        return self.absorbed + self.random


class _Expansion:
    """Terms are bit sets over the variables, which are numbered as they first appear."""

    def __init__(self) -> None:
        self.variables: dict[Variable, int] = {}
        self.intercept = True
        self.offsets: dict[Node, None] = {}
        self.random: dict[Grouping, None] = {}
        self.steps = 0

    def expand_node(self, node: Node, is_added: bool = True, is_summand: bool = True) -> list[int]:
        if node.kind == "number" and float(node.value) in (0, 1) and is_summand:
            self.intercept = is_added == (float(node.value) == 1)
            return []
        is_special_call = any(node.is_call(name) for name in ("offset", *LATENT_TERMS))
        if is_special_call or (node.kind == "group" and node.children[0].is_chain("|", "||")):
            if not (is_added and is_summand):
                raise node.make_error("An offset or a random effect can only be added, with +.")
            self.record_special_term(node)
            return []
        if node.kind in ("group", "sign"):
            negated = node.value == "-"
            if not negated:
                return self.expand_node(node.children[0], is_added, is_summand)
            if not is_summand:
                raise node.make_error("Terms cannot be removed here. For arithmetic, use I().")
            self.expand_removal(node.children[0], is_added, is_summand)
            return []
        if node.is_chain("+", "-"):
            return self.expand_sum(node, is_added, is_summand)
        if node.is_chain("^"):
            return self.expand_power(node)
        if node.is_chain("*", "/", ":", "%in%"):
            return self.expand_product(node)
        if node.is_chain("||"):
            raise node.make_error("Put brackets around uncorrelated random effects, as in (1 + x || clinic).")
        if node.kind == "chain":
            raise node.make_error(
                f"{node.tags[0]!r} is not a formula operator here. For arithmetic, use I()."
            )
        return [1 << self.variables.setdefault(parse_variable(node), len(self.variables))]

    def record_special_term(self, node: Node) -> None:
        if node.kind == "call":
            argument = node.match_arguments(("x",), 1)["x"]
            if node.is_call("offset"):
                require_columns(argument)
                self.offsets[argument] = None
            else:
                self.record_structured_term(node, argument)
            return
        effect, *groups = node.children[0].children
        if len(groups) > 1:
            raise groups[1].make_error("Write one |, as in (1 + dose | clinic).")
        inner = _Expansion()
        slopes = [_list_members(term) for term in sorted(inner.expand_node(effect), key=int.bit_count)]
        if inner.offsets or inner.random or any(variable.smooth for variable in inner.variables):
            raise effect.make_error("A random slope cannot be an offset, a smooth or another random effect.")
        if not (slopes or inner.intercept):
            raise effect.make_error(
                "This leaves no random effect. Write (1 | clinic) or (0 + dose | clinic)."
            )
        indexes = [self.variables.setdefault(variable, len(self.variables)) for variable in inner.variables]
        bar = node.children[0].tags[0]
        for grouping in _parse_groupings(groups[0]):
            if slopes:
                grouping = replace(
                    grouping,
                    kind=SLOPES_KIND,
                    text=f"{' '.join(effect.typed.split())} {bar} {grouping.name}",
                    slopes=tuple(map(tuple, slopes)),
                    has_intercept=inner.intercept,
                    is_correlated=bar == "|",
                ).renumber_variables(indexes)
            self.add_latent_term(node, grouping)

    def record_structured_term(self, node: Node, argument: Node) -> None:
        kind = node.value
        if not (argument.is_chain("|") and LATENT_TERMS[kind].accepts_groups):
            for grouping in _parse_groupings(argument):
                if len(grouping.columns) > 1 and LATENT_TERMS[kind].accepts_groups:
                    raise argument.make_error(f"For a series in each group, write {kind}(time | group).")
                self.add_latent_term(node, replace(grouping, kind=kind, text=f"{kind}({grouping.name})"))
            return
        first, *groups = argument.children
        if len(groups) > 1 or first.kind != "name":
            raise argument.make_error(f"Expected one column before one |, as in {kind}(year | clinic).")
        for grouping in _parse_groupings(groups[0]):
            columns, text = (*grouping.columns, first.value), f"{kind}({first.value} | {grouping.name})"
            self.add_latent_term(
                node, replace(grouping, columns=columns, kind=kind, text=text, is_within_groups=True)
            )

    def add_latent_term(self, node: Node, grouping: Grouping) -> None:
        if any(other.key == grouping.key and other != grouping for other in self.random):
            raise node.make_error(f"{grouping.name} has two kinds of latent term. Keep one.")
        self.random[grouping] = None

    def expand_sum(self, node: Node, is_added: bool, is_summand: bool) -> list[int]:
        terms: dict[int, None] = {}
        for operator, child in zip(("+", *node.tags), node.children, strict=True):
            if operator == "+":
                terms.update(dict.fromkeys(self.expand_node(child, is_added, is_summand)))
            else:
                for term in self.expand_removal(child, is_added, is_summand):
                    terms.pop(term, None)
        return self.deduplicate_terms(list(terms))

    def expand_removal(self, node: Node, is_added: bool, is_summand: bool) -> list[int]:
        """Raise if a removed variable is absent, as when age-group is one column's name."""
        variable_count = len(self.variables)
        terms = self.expand_node(node, not is_added, is_summand)
        if len(self.variables) > variable_count:
            absent = list(self.variables)[variable_count]
            raise node.make_error(
                f"- removes terms, but {absent.typed} is not among those before it. "
                "For a difference, use I(); put `backticks` around a column name with a hyphen."
            )
        return terms

    def expand_product(self, node: Node) -> list[int]:
        left = self.expand_node(node.children[0], is_summand=False)
        for operator, child in zip(node.tags, node.children[1:], strict=True):
            right = self.expand_node(child, is_summand=False)
            if operator == "/":
                left = self.deduplicate_terms(left + self.cross_terms([_merge_terms(left)], right))
            elif operator == "%in%":
                left = self.cross_terms(left, [_merge_terms(right)])
            else:
                left = self.deduplicate_terms(
                    (left + right if operator == "*" else []) + self.cross_terms(left, right)
                )
        return left

    def expand_power(self, node: Node) -> list[int]:
        base = result = self.expand_node(node.children[0], is_summand=False)
        if node.children[1].kind == "name":
            raise node.make_error("To combine two columns, write a:b. For a power, use I().")
        if len(base) == 1:
            raise node.make_error(f"In a formula, ^ crosses terms. For a power, write I({node.typed}).")
        for _ in range(min(evaluate_integer(node.children[1], 1, MAX_TERMS), len(base)) - 1):
            result = self.cross_terms(base, result)
        return result

    def cross_terms(self, left: list[int], right: list[int]) -> list[int]:
        self.count_steps(len(left) * len(right))
        return self.deduplicate_terms([a | b for a in left for b in right])

    def deduplicate_terms(self, terms: list[int]) -> list[int]:
        self.count_steps(len(terms))
        terms = list(dict.fromkeys(terms))
        self.count_steps(_MAX_STEPS * (len(terms) > MAX_TERMS))
        return terms

    def count_steps(self, steps: int) -> None:
        self.steps += steps
        if self.steps >= _MAX_STEPS:
            raise RatefitError(f"The formula expands past the limit of {MAX_TERMS:,} terms.")


def _merge_terms(terms: list[int]) -> int:
    return functools.reduce(int.__or__, terms, 0)


def _list_members(term: int) -> list[int]:
    members = []
    while term:
        members.append((term & -term).bit_length() - 1)
        term &= term - 1
    return members


def _parse_groupings(node: Node) -> list[Grouping]:
    expansion = _Expansion()
    terms = expansion.expand_node(node, is_summand=False)
    columns = [variable.column for variable in expansion.variables]
    if None in columns or not 0 < len(terms) <= _MAX_GROUPINGS:
        raise node.make_error(
            f"Expected 1 to {_MAX_GROUPINGS} groupings, each a column such as clinic or region:year."
        )
    distinct = any(variable.function for variable in expansion.variables)
    members = dict.fromkeys(tuple(str(columns[i]) for i in _list_members(term)) for term in terms)
    return [Grouping(names, distinct) for names in members]


def read_formula(text: str) -> Formula:
    if not isinstance(text, str):
        raise RatefitError(
            f'The first argument, formula, must be a string such as "y ~ x", not a {type(text).__name__}.'
        )
    return _read_formula(text)


@functools.lru_cache(64)
def _read_formula(text: str) -> Formula:
    tree = parse_expression(text)
    if not tree.is_chain("~") or len(tree.children) != 2:
        raise tree.make_error('A formula has one ~, with the events on its left, as in "deaths ~ age + sex".')
    response, right = tree.children
    require_columns(response)
    if response.is_chain("/", "|"):
        raise response.make_error(
            "Put the count of events on the left, and name the denominator with exposure=."
        )
    absorbed: list[Grouping] = []
    if right.is_chain("|"):
        if len(right.children) > 2:
            raise right.children[2].make_error("Write one |, and join the absorbed columns with +.")
        right, absorbed = right.children[0], _parse_groupings(right.children[1])
    expansion = _Expansion()
    bit_sets = expansion.expand_node(right)
    bit_sets = expand_smooths(bit_sets, expansion.variables, [g.name for g in (*absorbed, *expansion.random)])
    terms = [_list_members(term) for term in sorted(bit_sets, key=int.bit_count)]
    if absorbed and expansion.random:
        raise tree.make_error(
            "Absorbed effects and random effects cannot be combined. Use factor() for the former."
        )
    if not (terms or expansion.intercept or absorbed):
        raise right.make_error("The formula leaves nothing to estimate.")
    slopes = [term for grouping in expansion.random for term in grouping.slopes]
    used = sorted({member for term in (*terms, *slopes) for member in term})
    renumbered, variables = {old: new for new, old in enumerate(used)}, list(expansion.variables)
    if any(variables[i].argument == response and not variables[i].function for i in used):
        raise response.make_error(f"{response.typed} appears on both sides of the formula.")
    return Formula(
        text,
        response,
        assign_smooth_names([variables[i] for i in used]),
        tuple(tuple(renumbered[i] for i in sorted(t, key=lambda i: not variables[i].smooth)) for t in terms),
        expansion.intercept or bool(absorbed),
        tuple(expansion.offsets),
        tuple(absorbed),
        tuple(grouping.renumber_variables(renumbered) for grouping in expansion.random),
    )
