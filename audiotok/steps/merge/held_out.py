"""Apply the recipe's `held_out` setting, which puts every clip that meets some conditions into a given split."""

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
    filters: FilterSet  # not run here; it only supplies the view of a clip that the last filters would get

    def splits(self, records: pa.Table) -> pa.Array:
        """Return, for each record, the first split whose conditions all hold, or null if there is no such split.

        A condition on a column that the clip does not have counts as failed. Rejected records get null.
        """
        splits: list[str | None] = [None] * len(records)
        if not self.conditions:
            return pa.array(splits, pa.string())
        sources = list(self.filters.settings)
        for row, _, clip in self.filters.clip_views(records, sources):
            clip_columns = {normalize_name(column) for column in clip}
            values = clip.for_conditions()
            for split, conditions in self.conditions.items():
                has_all_columns = all(normalize_name(column) in clip_columns for column in conditions)
                if has_all_columns and describe_failed_condition(values, conditions) is None:
                    splits[row] = split
                    break
        return pa.array(splits, pa.string())
