"""What a model asks of the data: a formula, and the columns named beside it."""

import re
from dataclasses import dataclass
from functools import cached_property

from ratefit.families import PARTS
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.syntax import Node
from ratefit.formula.terms import Formula, Grouping
from ratefit.latent import LATENT_TERMS
lazy from ratefit.data.neighbors import NeighborGraph


@dataclass(frozen=True)
class ModelSpec:
    formula: Formula
    exposure: str | None = None
    weights: str | None = None
    clusters: tuple[str, ...] = ()  # each a column, or columns joined by ":"
    weight_type: str | None = None
    strata: str | None = None
    subpopulation: str | None = None  # a 0/1 column
    is_survey: bool = False
    time: str | None = None  # the column that orders the rows, within each cluster
    is_truncated: bool = False
    neighbors: NeighborGraph | None = None  # for spatial terms

    @property
    def is_compound(self) -> bool:
        """Whether the family has more than one formula, or is truncated."""
        return self.is_truncated or bool(self.formula.parts)

    @property
    def needs_exposure(self) -> bool:
        """Whether a rate depends on the exposure, because the mean is not proportional to it."""
        is_truncated = self.is_truncated or any(PARTS[part.name].has_exposure for part in self.formula.parts)
        return is_truncated and self.exposure_name is not None

    @property
    def part_offsets(self) -> tuple[Node, ...]:
        return tuple(offset for part in self.formula.parts for offset in part.offsets)

    @property
    def frequency_column(self) -> str | None:
        """The column that says how many identical rows each row stands for."""
        return self.weights if self.weight_type == "frequency" else None

    @property
    def variance_column(self) -> str | None:
        """The optional column that states the sampling variance of each count, as `person_time` writes it."""
        response = self.formula.response
        return f"{response.value}_variance" if response.kind == "name" else None

    @cached_property
    def exposure_node(self) -> Node | None:
        """The exposure, whether it was named or written as `offset(log(t))`."""
        if self.exposure is not None:
            return Node("name", self.exposure)
        logged = [offset for offset in self.formula.offsets if offset.is_call("log")]
        return logged[0].children[0] if len(logged) == 1 else None

    @cached_property
    def exposure_offsets(self) -> tuple[Node, ...]:
        """Offsets that add up to the log of the exposure, where nothing else gives it."""
        return self.formula.offsets if self.exposure_node is None else ()

    @cached_property
    def rate_offsets(self) -> tuple[Node, ...]:
        """Offsets beside the exposure, which are part of the rate."""
        if self.exposure_node is None:
            return ()
        return tuple(o for o in self.formula.offsets if self.exposure is not None or not o.is_call("log"))

    @property
    def exposure_name(self) -> str | None:
        if self.exposure_node is not None:
            return self.exposure_node.typed
        return f"exp({' + '.join(o.typed for o in self.exposure_offsets)})" if self.exposure_offsets else None

    @cached_property
    def exposure_columns(self) -> tuple[str, ...]:
        return _list_all_columns((self.exposure_node,) if self.exposure_node else self.exposure_offsets)

    @cached_property
    def predictors(self) -> tuple[str, ...]:
        """The columns that a rate depends on, other than groupings."""
        names = [name for variable in self.formula.variables for name in variable.columns]
        names += _list_all_columns(self.rate_offsets + self.part_offsets)
        return tuple(dict.fromkeys([*names, *(self.exposure_columns if self.needs_exposure else ())]))

    @cached_property
    def clusterings(self) -> tuple[Grouping, ...]:
        """Each clustering, then the intersection of two. For a survey: the units, then the strata."""
        columns = [_split_cluster(name) for name in self.clusters]
        if self.strata is not None:
            columns = [*((self.strata, *names) for names in columns), (self.strata,)]
        elif len(columns) > 1:
            columns.append(sum(columns, ()))
        return tuple(Grouping(tuple(dict.fromkeys(names))) for names in columns)

    @cached_property
    def design_columns(self) -> tuple[str, ...]:
        """The columns that label clusters and strata."""
        return tuple(dict.fromkeys(name for grouping in self.clusterings for name in grouping.columns))

    @cached_property
    def grouping_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for grouping in self.formula.groupings for name in grouping.columns))

    @cached_property
    def identifier_columns(self) -> frozenset[str]:
        """Groupings, clusterings and their columns, whose labels may identify people."""
        groupings = self.formula.groupings + self.clusterings
        return frozenset(name for grouping in groupings for name in (grouping.name, *grouping.columns))

    @cached_property
    def columns(self) -> tuple[str, ...]:
        names = [*list_columns(self.formula.response), *self.predictors, *self.grouping_columns]
        names += [*self.exposure_columns, *self._weights, *self.design_columns, *self._time]
        return tuple(dict.fromkeys(names))

    @cached_property
    def numeric(self) -> frozenset[str]:
        """Columns that must hold numbers."""
        computed = tuple(variable.argument for variable in self.formula.variables if not variable.column)
        nodes = (self.formula.response, *self.formula.offsets, *self.part_offsets, *computed)
        return frozenset([*_list_all_columns(nodes), *self.exposure_columns, *self._weights, *self._time])

    @cached_property
    def date_candidates(self) -> frozenset[str]:
        """Columns whose dates are read as decimal years. A count, an exposure or a weight is never a date."""
        nodes = (self.formula.response, *self.formula.offsets)
        return (self.numeric | self.bare) - {
            *_list_all_columns(nodes),
            *self.exposure_columns,
            *self._weights,
        }

    @cached_property
    def transformed(self) -> frozenset[str]:
        """Columns that are arguments of an expression, such as bands(x, c(0.7)) or I(x >= 0.7)."""
        nodes = (self.formula.response, *self.formula.offsets, *self.part_offsets)
        names = [name for v in self.formula.variables if not v.column for name in v.columns]
        return frozenset([*names, *_list_all_columns(tuple(node for node in nodes if node.kind != "name"))])

    @cached_property
    def labels(self) -> frozenset[str]:
        """Columns whose values are levels whatever their type."""
        declared = [v.column for v in self.formula.variables if v.column and v.function]
        return frozenset([*declared, *self.grouping_columns, *self.design_columns])

    @cached_property
    def bare(self) -> frozenset[str]:
        """Columns that are factors if they hold text, and numbers otherwise."""
        return frozenset(v.column for v in self.formula.variables if v.column and not v.function)

    @property
    def has_serial_term(self) -> bool:
        """Whether a latent term describes the serial correlation along `time`."""
        return any(LATENT_TERMS[g.kind].is_serial and g.columns[-1] == self.time for g in self.formula.random)

    @property
    def _time(self) -> tuple[str, ...]:
        return () if self.time is None else (self.time,)

    @property
    def _weights(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weights, self.subpopulation) if name is not None)


def _split_cluster(name: str) -> tuple[str, ...]:
    """Split "a:b" into its columns. As in a formula, `backticks` protect a name that contains a colon."""
    pieces = re.findall(r"`([^`]+)`|([^:`]+)", name) if ":" in name else []
    return tuple(quoted or bare.strip() for quoted, bare in pieces if quoted or bare.strip()) or (name,)


def _list_all_columns(nodes: tuple[Node, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in list_columns(node)))
