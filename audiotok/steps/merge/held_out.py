"""Apply the recipe's `held_out` setting, which puts every clip that meets some conditions into a given split.

The recipe is the user's settings. A record is one row of the corpus's working table, and describes one use of a clip.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from audiotok.io.user_values import normalize_name
from audiotok.recipe.conditions import Where, describe_failed_condition
from audiotok.recipe.filters.filter_set import FilterSet


@dataclass(frozen=True)
class HeldOutRules:
    """The conditions under which a clip is held out, such as `{"test": {"speaker": ["tara"]}}`."""

    conditions: Mapping[str, Where]  # for each split, a mapping from column name to condition
    filters: FilterSet  # no filter is run here; this only builds each clip's columns as a filter would see them

    def splits(self, records: pa.Table) -> pa.Array:
        """Return, for each record, the first split whose conditions all hold, or null if there is no such split.

        A condition on a column that the clip does not have counts as failed. Rejected records get null.
        """
        splits: list[str | None] = [None] * len(records)
        if not self.conditions:
            return pa.array(splits, pa.string())
        all_source_names = list(self.filters.settings)
        # `clip_views` skips rejected records. Each `clip` maps a column's name to its value, like a dict.
        for row, _, clip in self.filters.clip_views(records, all_source_names):
            clip_columns = {normalize_name(column) for column in clip}
            value_by_column = clip.for_conditions()
            for split, conditions in self.conditions.items():
                has_all_columns = all(normalize_name(column) in clip_columns for column in conditions)
                # `describe_failed_condition` returns None if every condition holds.
                if has_all_columns and describe_failed_condition(value_by_column, conditions) is None:
                    splits[row] = split
                    break
        return pa.array(splits, pa.string())
