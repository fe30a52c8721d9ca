"""The `card` option of an export, which sets the licence, the language and other fields of its dataset card.

A dataset card is a README.md that starts with a YAML header. The Hugging Face Hub reads the fields from that header.
"""

import difflib
from typing import Annotated, Any

from pydantic import ConfigDict, Field, JsonValue, field_validator, model_validator

from audiotok.recipe import Name, Settings, parse_yaml_text

# The export computes these from its files.
_OWN_KEYS = ("configs", "dataset_info")
# The Hub ignores a key that it does not know, so a key that nearly spells one of these is taken for a mistake.
_COMMON_KEYS = (
    *("annotations_creators", "description", "language", "language_bcp47", "language_creators", "language_details"),
    *("license", "license_details", "license_link", "license_name", "multilinguality", "pretty_name"),
    *("size_categories", "source_datasets", "tags", "task_categories", "task_ids"),
)
_MIN_SIMILARITY = 0.85


class CardFields(Settings):
    """The keys of `card`. A key that is not declared here goes into the card's header as it is."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    license: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    language: list[Name] | None = None
    tags: list[Name] | None = None  # added to audiotok's own tags
    description: Name | None = None  # Markdown for the top of the card's text

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, section: Any) -> Any:
        section = parse_yaml_text(section, example="{license: cc-by-4.0, language: [en]}")
        if not isinstance(section, dict):
            return section
        if all(value is None for value in section.values()):
            raise ValueError("give a field, such as `license`")
        for key in section:
            if key in _OWN_KEYS:
                raise ValueError(f"`{key}` describes the export's files, so the export writes it")
            similar_keys = difflib.get_close_matches(str(key).lower(), _COMMON_KEYS, n=1, cutoff=_MIN_SIMILARITY)
            if similar_keys and key not in _COMMON_KEYS:
                raise ValueError(f"the Hugging Face Hub ignores '{key}'; write '{similar_keys[0]}'")
        return section

    @field_validator("language", "tags", mode="before")
    @classmethod
    def _wrap_single_value(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("license", "language")
    @classmethod
    def _check_identifiers(cls, value: str | list[str] | None) -> str | list[str] | None:
        """Raise ValueError for a value that the Hub would refuse when the folder is uploaded."""
        for identifier in [value] if isinstance(value, str) else value or []:
            if identifier != identifier.lower() or " " in identifier or "," in identifier:
                raise ValueError(
                    f"the Hugging Face Hub would refuse '{identifier}'; "
                    "it takes identifiers in lower case, such as cc-by-4.0 or [en, fr]"
                )
        return value

    def header(self) -> dict[str, Any]:
        """Return the fields for the card's YAML header, other than `tags`."""
        return self.model_dump(exclude={"tags", "description"}, exclude_none=True)
