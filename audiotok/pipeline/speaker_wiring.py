"""Work out what a recipe's `speaker` stage has to do, given its sources and its tables of pairs.

A stage group is one key of the recipe's `stages`. A source is one input that the recipe lists, such as a table or a
folder of audio. A voice is a name in the stage's `voices`, and a reference is an audio file that a table's row names.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import fields

from audiotok.errors import AudiotokError
from audiotok.ingest.source_reader import SourceReader
from audiotok.pipeline.recipe import Recipe
from audiotok.pipeline.recipe_columns import unknown_column_error
from audiotok.recipe.source_settings import Source, sources_split_by_speaker
from audiotok.runtime.run_stage_group import StageGroup
from audiotok.stages.speaker_stages import CompareVoices, EmbedSpeaker, GroupVoices
from audiotok.steps.speakers.speaker_group import SpeakerGroup
from audiotok.store.stage_columns import Column


def wire_speakers(
    groups: Sequence[StageGroup], recipe: Recipe, sources: Mapping[str, Source], readers: Sequence[SourceReader]
) -> list[StageGroup]:
    """Return the groups, with a `SpeakerGroup` in place of each built-in speaker stage. Only the first names clips."""
    has_references = any(reader.has_references for reader in readers)
    has_cut_sources = any(source.cut for source in sources.values())
    wired: list[StageGroup] = []
    for group in groups:
        embed, compare = group.stages[0], group.stages[-1]
        if not (isinstance(embed, EmbedSpeaker) and isinstance(compare, CompareVoices)):
            wired.append(group)
            continue
        settings = recipe.stages[group.name].model_dump()
        changed_keys = recipe.stages[group.name].model_dump(exclude_defaults=True)
        is_first = not any(isinstance(earlier, SpeakerGroup) for earlier in wired)
        if "group_similarity" in changed_keys and not (is_first and has_cut_sources):
            raise AudiotokError(
                f"stages.{group.name}: `group_similarity` is for naming the clips of a source with `cut`."
            )
        if "min_similarity" in changed_keys and not is_first:
            raise AudiotokError(
                f"stages.{group.name}: only the first speaker stage names clips. Remove `min_similarity`."
            )

        compares = bool(compare.examples) or has_references
        names_clips = is_first and (bool(compare.examples) or has_cut_sources)
        embed_references = copy(embed)
        embed_references.name = f"{group.name}_references"
        group_voices = GroupVoices(embed, settings["group_similarity"])
        group_voices.name = f"{group.name}_groups"
        own_fields = {field.name: getattr(group, field.name) for field in fields(group)}
        own_fields |= {"stages": group.stages if compares else [embed], "amends": "speaker" if names_clips else None}
        wired.append(
            SpeakerGroup(
                **own_fields,
                embed=embed,
                compare=compare if compares else None,
                embed_references=embed_references,
                group_voices=group_voices,
                min_similarity=settings["min_similarity"],
                split_by_speaker=sources_split_by_speaker(sources),
            )
        )
    return wired


def check_scores_have_references(
    score_columns: Mapping[str, Mapping[str, Column]], groups: Sequence[StageGroup], readers: Sequence[SourceReader]
) -> None:
    """Raise AudiotokError if pairs are to be mined by speaker similarity, but there is no voice or reference."""
    reader_by_name = {reader.name: reader for reader in readers}
    computed_columns = {column for group in groups for column in group.columns}
    needs_references = {
        column
        for group in groups
        if isinstance(group, SpeakerGroup) and group.compare and not group.voice_names
        for column in group.columns
        if column.stage == group.compare.name
    }
    for table_name, column_by_score in score_columns.items():
        lacks_references = table_name in reader_by_name and not reader_by_name[table_name].has_references
        for column in column_by_score.values():
            if column not in computed_columns or (lacks_references and column in needs_references):
                raise unknown_column_error("pairs.mine.by", column.field, [])


def naming_group(groups: Sequence[StageGroup]) -> SpeakerGroup | None:
    """Return the group that gives speakers to the clips that have none, if the recipe has one."""
    return next((group for group in groups if isinstance(group, SpeakerGroup) and group.amends), None)


def speaker_warnings(
    groups: Sequence[StageGroup], recipe: Recipe, sources: Mapping[str, Source], readers: Sequence[SourceReader]
) -> Iterator[str]:
    """Yield a warning for each short example, and each `columns.group` or `columns.reference` that has no effect."""
    namer = naming_group(groups)
    for example in namer.compare.examples if namer and namer.compare else ():
        if example.is_short:
            yield f"The voice {example.name} has a short example, {example.uri}, and may miss clips. Give 5 to 30 s."
    for reader in readers:
        source = sources.get(reader.name)
        if source and source.is_split_by_speaker:
            has_speakers = "speaker" in reader.roles or source.speaker or source.cut or (namer and namer.voice_names)
            if not has_speakers:
                yield f"{reader.name}: columns.group is the speaker, but nothing gives its clips a speaker."
    reference_columns = [source.columns.reference for source in recipe.sources]
    reference_columns += [table.columns.reference for table in recipe.pairs]
    if any(reference_columns) and not any(isinstance(group, SpeakerGroup) for group in groups):
        yield "columns.reference has no effect without `stages: {speaker: {}}`."
