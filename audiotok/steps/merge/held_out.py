"""The recipe's `held_out`: clips that a condition puts in a split."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from audiotok.io.user_values import normalize_name
from audiotok.recipe.conditions import Where, describe_failed_condition
from audiotok.recipe.filters.filter_set import FilterSet


@dataclass(frozen=True)
class HeldOutRules:
    conditions: Mapping[str, Where]  # by split
    sight: FilterSet  # what they see of a record: all that the last filters would

    def splits(self, records: pa.Table) -> pa.Array:
        """For each clip's record, the first split whose conditions all hold. One on a column that it lacks does not."""
        splits: list[str | None] = [None] * len(records)
        for row, _, clip in self.sight.clip_views(records, list(self.sight.settings)) if self.conditions else ():
            known, cells = set(map(normalize_name, clip)), clip.for_conditions()
            for split, where in self.conditions.items():
                if known.issuperset(map(normalize_name, where)) and describe_failed_condition(cells, where) is None:
                    splits[row] = split
                    break
        return pa.array(splits, pa.string())
